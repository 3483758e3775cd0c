"""Models from `branchfit fit` on the suite's sets, which are kept so that a rerun is quick."""

import argparse
from pathlib import Path

import numpy as np

import branchfit
from benchmarks.suite.cells import GROUPS, Row


def add_model_options(parser: argparse.ArgumentParser, labels: int) -> None:
    parser.add_argument("data", type=Path, help="DATA/suite")
    parser.add_argument("--sets", nargs="+", default=GROUPS["ten"])
    parser.add_argument("--labels", type=int, default=labels, help="the training rows of each model")
    parser.add_argument("--models", type=Path, default=Path("runs/models"), help="empty it when the code changes")


def fitted(options: argparse.Namespace, name: str, rows: list[Row], settings: dict[str, object] | None = None):
    path = options.models / name
    if not path.is_dir():
        branchfit.fit(texts(rows), labels(rows).tolist(), settings={"baselines": [], **(settings or {})}).save(path)
    return branchfit.load(path)


def texts(rows: list[Row]) -> list[str]:
    return [row.text for row in rows]


def labels(rows: list[Row]) -> np.ndarray:
    return np.array([row.label for row in rows])
