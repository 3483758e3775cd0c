"""Run one side's work in a process of its own, and compare the rounds of two sides."""

import argparse
import json
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, replace
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import NamedTuple

import torch

from benchmarks.common.commands import measure
from benchmarks.sides.job import Job


class Result(NamedTuple):
    seconds: float
    one_text: float
    megabytes: float

    @classmethod
    def median_of(cls, rounds: Sequence["Result"]) -> "Result":
        return cls(*map(median, zip(*rounds, strict=True)))


class Sides(NamedTuple):
    peers_python: str
    folder: Path
    job: Job

    def run(self, side: str, **changes: object) -> Result:
        python = sys.executable if side == "branchfit" else self.peers_python
        cost = measure(python, "-m", f"benchmarks.sides.with_{side}", json.dumps(asdict(replace(self.job, **changes))))
        return Result(**{"megabytes": cost.megabytes} | json.loads((self.folder / "timing.json").read_bytes()))

    def write_rows(self, name: str, texts: list[str], labels: Sequence[str] = ()) -> None:
        (self.folder / f"{name}.json").write_text(json.dumps([texts, labels]))


def add_round_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("data", type=Path)
    parser.add_argument("python", help="of the environment that peers_env.sh makes")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--share", type=float, default=1, help="of each work's texts, for a quick look")


@contextmanager
def sides_of(options: argparse.Namespace, **fields: object) -> Iterator[Sides]:
    """`fields` are those that all its jobs share."""
    # Or a side whose install has no bytecode would compile its source in every start.
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    with TemporaryDirectory() as folder:
        yield Sides(options.python, Path(folder), Job(folder, options.device, options.threads, **fields))


def speed_up(ours: Sequence[float], theirs: Sequence[float]) -> str:
    """How many times as fast we are: the rounds' median, and their range."""
    ratios = [their / our for our, their in zip(ours, theirs, strict=True)]
    return f"{median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
