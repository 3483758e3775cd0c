"""Do `count`'s intervals hold, how narrow are they, and how well does it do with no checked row?

python -m benchmarks counting DATA --keep FOLDER [--sets suite/cr ...] [--labels 1250] [--draws 200] [KEY=VALUE ...]

Each set gets one fit on random training rows, and its test rows are the file to count. They are predicted once and kept
in FOLDER, and the checked rows are then drawn many times. `pip install ppi-python` adds the peer.
A tiny run: --sets suite/cr --labels 40 --rows 200 --checked 50 --draws 5 pretrained=bundled
"""

import argparse
import pickle
import random
from collections import defaultdict
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

import numpy as np
from pyarrow import parquet

import branchfit
from benchmarks.common.options import parser_of
from branchfit.inference.counting.counter import errors_of
from branchfit.inference.counting.estimator import Estimator
from branchfit.inference.counting.tally import ErrorRate, HeldOut, Tally, Z

SETS = [
    "field/patient_comments",
    *(f"suite/{name}" for name in ("ag_news", "sms_spam", "subj", "emotion", "banking77", "tweet_irony")),
]
GROUP_COLUMNS = ("trust", "month")
RARE = 0.01
# Moved shares differ from training's in at least this share of the rows.
FAR = 0.3
MOVED_ROWS = 1000
NONE = np.zeros(0, int)


class Predicted(NamedTuple):
    kind: str
    labels: list[str]
    probabilities: np.ndarray
    decided: np.ndarray
    truth: np.ndarray
    columns: dict[str, np.ndarray]
    errors: HeldOut | ErrorRate | None

    def tally(self, checked: np.ndarray, rows: np.ndarray | slice = slice(None)) -> Tally:
        checked = np.sort(checked)
        truth = self.truth[rows][checked]
        return Tally(self.kind, self.labels, self.probabilities[rows], self.decided[rows], checked, truth, self.errors)


def settings_of(options: argparse.Namespace) -> dict[str, str]:
    return dict(setting.split("=", 1) for setting in options.settings)


def text_of(row: dict) -> str | dict[str, str]:
    """With its question, if it is an answer to one."""
    return {"question": row["question"], "text": row["text"]} if "question" in row else row["text"]


def predict(folder: Path, options: argparse.Namespace) -> Predicted:
    ready = options.models and options.models / f"{folder.name}-{options.labels}"
    if ready and ready.is_dir():
        model = branchfit.load(ready)
    else:
        train = random.Random(0).sample(parquet.read_table(folder / "train.parquet").to_pylist(), options.labels)
        model = branchfit.fit(list(map(text_of, train)), [row["label"] for row in train], settings=settings_of(options))
    rows = parquet.read_table(folder / "test.parquet").to_pylist()[: options.rows]
    task = model._head.description.task
    logits = model._logits(list(map(text_of, rows)), {"": model._head})[""]
    given = [task.classes(row["label"]) for row in rows]
    labels = [*model.labels, *sorted({label for cell in given for label in cell} - set(model.labels))]
    return Predicted(
        task.kind,
        labels,
        task.probabilities(logits).double().numpy().clip(1e-12),
        np.array([[label in task.classes(cell) for label in model.labels] for cell in task.decide(logits)]),
        np.array([[label in cell for label in labels] for cell in given]),
        {name: np.array([str(row[name]) for row in rows]) for name in GROUP_COLUMNS if name in rows[0]},
        errors_of(model._head),
    )


def holds(low: np.ndarray, high: np.ndarray, true: np.ndarray) -> np.ndarray:
    return (low <= true + 1e-12) & (true <= high + 1e-12)


def wilson_width(share: np.ndarray, rows: float) -> float:
    return float(np.mean(2 * Z * np.sqrt(share * (1 - share) / rows + (Z / rows / 2) ** 2) / (1 + Z**2 / rows)))


def peer_intervals(tally: Tally) -> dict[str, tuple[np.ndarray, np.ndarray]]:
    """With its tuned λ, both for all classes and for each, and cut to the possible shares."""
    from ppi_py import ppi_mean_ci

    predicted = tally.predictions(np.arange(len(tally)))
    # It divides by the predictions' variance, which is 0 for a class that the model lacks.
    predicted = predicted + np.random.default_rng(0).normal(0, 1e-9, predicted.shape)
    rows = tally.truth.astype(float), predicted[tally.is_labelled], predicted[~tally.is_labelled]
    return {
        f"ppi-python, λ by {mode}": np.clip(ppi_mean_ci(*rows, alpha=0.05, lam_optim_mode=mode), 0, 1)
        for mode in ("overall", "element")
    }


def with_checked_rows(predicted: Predicted, checked: int, draws: int) -> None:
    generator = np.random.default_rng(0)
    true = predicted.truth.mean(0)
    is_rare = true < RARE
    held = defaultdict(list)
    widths = defaultdict(list)
    for _ in range(draws):
        tally = predicted.tally(generator.choice(len(predicted.truth), checked, replace=False))
        whole = Estimator(tally).whole
        intervals = {"count": (whole.low, whole.high)} | (peer_intervals(tally) if find_spec("ppi_py") else {})
        for name, (low, high) in intervals.items():
            held[name].append(holds(low, high, true))
            widths[name].append(np.mean(high - low))
        widths["alone"].append(wilson_width(tally.truth.mean(0), checked))
        more = generator.choice(len(predicted.truth), min(int(2.5 * checked), len(predicted.truth)), replace=False)
        widths["more"].append(wilson_width(predicted.truth[more].mean(0), 2.5 * checked))
        for column, values in predicted.columns.items():
            groups = [np.flatnonzero(values == value) for value in np.unique(values)]
            estimator = Estimator(tally, groups)
            for rows in groups:
                estimate = estimator.estimate(rows)
                held[f"count by {column}"].append(holds(estimate.low, estimate.high, predicted.truth[rows].mean(0)))
                widths[f"count by {column}"].append(np.mean(estimate.high - estimate.low))
    print(
        f"  {checked} checked. Wilson's width from them alone {np.mean(widths['alone']):.2%}, "
        f"and from 2.5 times as many {np.mean(widths['more']):.2%}"
    )
    for name, flags in held.items():
        by_class = np.mean(flags, 0)
        rare = f", the {is_rare.sum()} rare {by_class[is_rare].mean():.1%}" if is_rare.any() else ""
        print(
            f"    {name}: width {np.mean(widths[name]):.2%}, "
            f"held {by_class.mean():.1%}{rare}, the worst class {by_class.min():.1%}"
        )


def with_learned_rows(folder: Path, options: argparse.Namespace) -> None:
    """As in the tutorial: a model is fitted on a partly labelled file, and counts it. Each draw takes a fit."""
    rows = parquet.read_table(folder / "train.parquet").to_pylist()[: options.rows]
    texts = list(map(text_of, rows))
    held = []
    widths = []
    for seed in range(options.refits):
        drawn = set(random.Random(seed).sample(range(len(rows)), options.labels))
        labels = [row["label"] if place in drawn else None for place, row in enumerate(rows)]
        model = branchfit.fit(texts, labels, seed=seed, settings=settings_of(options))
        given = [model._head.description.task.classes(row["label"]) for row in rows]
        for line in model.count(texts, labels):
            true = np.mean([line["label"] in cell for cell in given])
            held.append(line["low"] <= true <= line["high"])
            widths.append([line["high"] - line["low"], wilson_width(true, options.labels), abs(line["share"] - true)])
    width, alone, error = np.mean(widths, 0)
    print(
        f"{folder.name}: {options.labels} of {len(rows):,} rows checked and learned. Held {sum(held)} of {len(held)}; "
        f"error {error:.2%}, width {width:.2%}, Wilson's from them alone {alone:.2%}"
    )


def moved_rows(truth: np.ndarray, generator: np.random.Generator) -> np.ndarray:
    """Drawn with replacement, for shares from a Dirichlet distribution. Rare classes stay rare, having few rows."""
    counts = truth.sum(0)
    while True:
        weights = truth @ (generator.dirichlet(np.full(len(counts), 0.5)) / np.maximum(counts, 20)) + 1e-12
        rows = generator.choice(len(truth), MOVED_ROWS, p=weights / weights.sum())
        if np.abs(truth[rows].mean(0) - truth.mean(0)).sum() / 2 >= FAR:
            return rows


def with_none_checked(predicted: Predicted, draws: int) -> None:
    generator = np.random.default_rng(0)
    everything = np.arange(len(predicted.truth))
    files = {"as they are": [everything], "moved far": [moved_rows(predicted.truth, generator) for _ in range(draws)]}
    for column, values in predicted.columns.items():
        files[f"by {column}"] = [np.flatnonzero(values == value) for value in np.unique(values)]
    print(f"  None checked, and the model keeps {type(predicted.errors).__name__}")
    for name, drawn in files.items():
        figures = []
        for rows in drawn:
            tally = predicted.tally(NONE, rows)
            true = predicted.truth[rows].mean(0)
            share, low, high, *_ = Estimator(tally).whole
            plain = tally.padded(tally.decided).mean(0)
            by_class = np.array([abs(share - true), abs(plain - true), high - low, holds(low, high, true)])
            # With no labels, nothing tells of a class that training had no row of.
            learned = np.setdiff1d(np.arange(tally.decided.shape[1]), tally.unmeasured)
            figures.append(by_class[:, learned].mean(1))
        error, plain_error, width, held = np.mean(figures, 0)
        print(
            f"    shares {name}: error {error:.2%}, plain counting's {plain_error:.2%}, "
            f"ratio {error / max(plain_error, 1e-9):.2f}; width {width:.1%}, held {held:.1%}"
        )


def main() -> None:
    parser = parser_of(__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("settings", nargs="*", metavar="KEY=VALUE", help="For the fits")
    parser.add_argument("--keep", type=Path, required=True, help="A folder for the predictions")
    parser.add_argument("--sets", nargs="+", default=SETS)
    parser.add_argument("--labels", type=int, default=1250, help="Training rows")
    parser.add_argument("--models", type=Path, help="A folder with models that are fitted already, as SET-LABELS")
    parser.add_argument("--rows", type=int, help="Only so many rows of the file")
    parser.add_argument("--checked", type=int, nargs="*", default=[100, 300])
    parser.add_argument("--draws", type=int, default=200)
    parser.add_argument("--refits", type=int, help="Instead, check the rows that the model learns, in so many fits")
    options = parser.parse_intermixed_args()
    options.keep.mkdir(parents=True, exist_ok=True)
    for name in options.sets:
        if options.refits:
            with_learned_rows(options.data / name, options)
            continue
        kept = options.keep / f"{Path(name).name}-{options.labels}-{options.rows or 'all'}.pickle"
        if not kept.is_file():
            kept.write_bytes(pickle.dumps(tuple(predict(options.data / name, options))))
        predicted = Predicted(*pickle.loads(kept.read_bytes()))
        is_right = (predicted.tally(NONE).padded(predicted.decided) == predicted.truth).all(1)
        print(f"{name}: {len(is_right):,} rows, {len(predicted.labels)} classes, {is_right.mean():.1%} right")
        for checked in options.checked:
            with_checked_rows(predicted, checked, options.draws)
        with_none_checked(predicted, options.draws)
