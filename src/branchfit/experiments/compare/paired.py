"""Means over samples of labels, and paired differences, with Student's 95% intervals."""

from statistics import fmean, stdev
from typing import NamedTuple

from scipy.stats import t as student

from branchfit.experiments.compare.file import LabelCount

Scores = dict[LabelCount, dict[str, dict[int, float]]]
"""By label count, then configuration, then seed. The first configuration is the reference."""


class Estimate(NamedTuple):
    mean: float
    margin: float | None
    """None for one sample."""


class Result(NamedTuple):
    labels: LabelCount
    name: str
    samples: int
    score: Estimate
    difference: Estimate | None
    """From the reference, sample by sample."""
    fewer_errors: float | None
    """The share of the reference's errors that is saved. Only for accuracy."""


def estimate(values: list[float]) -> Estimate:
    count = len(values)
    margin = float(student.ppf(0.975, count - 1)) * stdev(values) / count**0.5 if count > 1 else None
    return Estimate(fmean(values), margin)


def results(scores: Scores, metric: str) -> list[Result]:
    rows = []
    for labels, by_name in scores.items():
        reference = next(iter(by_name.values()))
        for name, own in by_name.items():
            difference = None if own is reference else estimate([own[seed] - reference[seed] for seed in own])
            errors = 1 - fmean(reference[seed] for seed in own)
            saved = difference.mean / errors if difference and metric == "accuracy" and errors else None
            rows.append(Result(labels, name, len(own), estimate(list(own.values())), difference, saved))
    return rows
