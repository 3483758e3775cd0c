"""Run one side's work in a process of its own, and compare the rounds of two sides."""

import argparse
import json
import sys
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path
from statistics import median
from typing import NamedTuple

from job import Job

HERE = Path(__file__).resolve().parent
sys.path.append(str(HERE.parent))
from runs import measure, train  # noqa: E402, F401


class Result(NamedTuple):
    seconds: float
    tokens: int
    one_text: float
    megabytes: float


class Sides:
    def __init__(self, options: argparse.Namespace, folder: Path) -> None:
        self._options, self._folder = options, folder
        self._job = Job("", str(folder), 0, options.device, options.threads, "auto", options.batch, options.whole)

    def run(self, side: str, **changes: object) -> Result:
        python = sys.executable if side == "branchfit" else self._options.python
        cost = measure(python, HERE / f"with_{side}.py", json.dumps(asdict(replace(self._job, **changes))))
        return Result(**{"megabytes": cost.megabytes} | json.loads((self._folder / "timing.json").read_bytes()))


class Ratio(NamedTuple):
    """How many times as fast we are, over the rounds."""

    middle: float
    lowest: float
    highest: float

    @classmethod
    def of(cls, ours: Sequence[float], theirs: Sequence[float]) -> "Ratio":
        each = [their / our for our, their in zip(ours, theirs, strict=True)]
        return cls(median(each), min(each), max(each))

    def __str__(self) -> str:
        return f"{self.middle:.2f} times as fast ({self.lowest:.2f} to {self.highest:.2f})"
