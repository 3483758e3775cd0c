"""Where a head goes wrong on the rows that it was scored on, as plain data."""

from dataclasses import dataclass, field
from itertools import chain, zip_longest
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from branchfit.evaluation.intervals import wilson
from branchfit.reports.plots import Line, Plot
from branchfit.run.outcome import Scored
from branchfit.tasks.base import Classes
from branchfit.tasks.multi_label import MultiLabel

MOST_CLASSES = 50
_MOST_MISTAKES, _MOST_POINTS, _BINS = 50, 1000, 10
_MOST_LABELS_OF_A_MISTAKE = 4
_Array = NDArray[Any]


class ClassScore(NamedTuple):
    label: str
    rows: int
    precision: float | None
    """None if the class is never predicted."""
    recall: float
    f1: float
    average_precision: float
    curve: Line
    """Precision against recall."""


class Confusion(NamedTuple):
    labels: list[str]
    counts: _Array
    """[true, predicted]. One more row and column than labels hold the classes that are not shown, if any."""


class Mistake(NamedTuple):
    row: int
    truth: str
    decided: str
    labels: list[str]
    """Those whose explanations bear on it, the most telling first."""
    missed: tuple[str, ...] = ()
    wrongly_given: tuple[str, ...] = ()
    """These two are for a row with several labels."""


@dataclass(frozen=True)
class Diagnosis:
    plots: list[Plot]
    mistakes: list[Mistake]
    """The worst first."""
    classes: list[ClassScore] = field(default_factory=list)
    """The commonest, up to `MOST_CLASSES`."""
    confusion: Confusion | None = None


def diagnose(scored: Scored) -> Diagnosis:
    if not isinstance(scored.task, Classes):
        return _regression(scored)
    return (_multi_label if isinstance(scored.task, MultiLabel) else _single_label)(scored, scored.task)


def _single_label(scored: Scored, task: Classes) -> Diagnosis:
    from torchmetrics.functional.classification import multiclass_confusion_matrix

    labels = task.labels
    targets = scored.targets.numpy()
    decided = task.chosen(scored.logits).numpy()
    confidence = task.probabilities(scored.logits.double()).numpy()[range(len(decided)), decided]
    shown = _commonest(np.bincount(targets, minlength=len(labels))[: len(labels)])
    classes = _classes(scored, task, shown)

    # A label that training never saw has an index past the others.
    place = torch.full([len(labels) + 1], len(shown))
    place[shown] = torch.arange(len(shown))
    true = place[targets.clip(max=len(labels))]
    predicted = place[decided]
    size = max(len(shown), int(true.max()) + 1, int(predicted.max()) + 1)
    counts = multiclass_confusion_matrix(predicted, true, size).numpy()

    mistakes = []
    for row in _worst(confidence * (decided != targets)):
        truth, guess = str(scored.rows.cells[row]), labels[decided[row]]
        mistakes.append(Mistake(row, truth, guess, [guess, truth] if truth in labels else [guess]))
    plots = [
        _precision_recall(classes),
        _calibration(confidence, decided == targets, "probability of the prediction"),
        _kept(scored, task),
    ]
    return Diagnosis(plots, mistakes, classes, Confusion([labels[index] for index in shown], counts))


def _multi_label(scored: Scored, task: Classes) -> Diagnosis:
    labels = task.labels
    targets = scored.targets.numpy()[:, : len(labels)].astype(bool)
    probabilities = task.probabilities(scored.logits.double()).numpy()
    decided = task.chosen(scored.logits).numpy()
    shown = _commonest(targets.sum(0))
    classes = _classes(scored, task, shown)
    errors = np.abs(probabilities - targets) * (decided != targets)

    def mistake(row: int, worst: _Array) -> Mistake:
        def named(chosen: _Array) -> tuple[str, ...]:
            return tuple(labels[index] for index in np.argsort(-probabilities[row], kind="stable") if chosen[index])

        truth, guess = (", ".join(named(chosen[row])) or "no label" for chosen in (targets, decided))
        telling = list(dict.fromkeys([int(worst[row].argmax()), *_worst(errors[row])]))[:_MOST_LABELS_OF_A_MISTAKE]
        missed, wrongly_given = (named(chosen[row] & (errors[row] > 0)) for chosen in (targets, decided))
        return Mistake(row, truth, guess, [labels[index] for index in telling], missed, wrongly_given)

    # Under a low threshold every missed label is further off than any that was wrongly given, so the kinds take turns.
    kinds = [[mistake(row, kind) for row in _worst(kind.max(1))] for kind in (errors * decided, errors * targets)]
    by_row: dict[int, Mistake] = {}
    for candidate in filter(None, chain(*zip_longest(*kinds))):
        by_row.setdefault(candidate.row, candidate)
    mistakes = list(by_row.values())
    calibration = _calibration(probabilities.ravel(), targets.ravel(), "probability of a label")
    return Diagnosis([_precision_recall(classes), calibration, _kept(scored, task)], mistakes, classes)


def _regression(scored: Scored) -> Diagnosis:
    targets, values = np.array(scored.rows.cells, float), np.array(scored.task.decide(scored.logits))
    drawn = np.random.default_rng(0).permutation(len(values))[:_MOST_POINTS]
    # Ticks have four digits, in which values such as dates would all be the same.
    origin = targets.min() if np.ptp(targets) < abs(targets.min()) / 100 else 0
    less = f" − {_value_text(origin)}".replace("− -", "+ ") if origin else ""
    points = Line(f"{len(drawn):,} of {len(values):,} rows", targets[drawn] - origin, values[drawn] - origin)
    mistakes = [
        Mistake(row, _value_text(targets[row]), _value_text(values[row]), list(scored.task.labels))
        for row in _worst(np.abs(values - targets))
    ]
    plot = Plot("Predictions", f"true value{less}", f"predicted{less}", [points], marks="points", diagonal=True)
    return Diagnosis([plot], mistakes)


def _value_text(value: float) -> str:
    """Six digits, or more if the whole part needs them: dates and prices differ in their last ones."""
    return f"{value:.6g}" if abs(value) < 1e4 else f"{value:.2f}".removesuffix(".00")


def _commonest(counts: _Array) -> list[int]:
    return sorted(np.argsort(-counts, kind="stable")[:MOST_CLASSES].tolist())


def _worst(errors: _Array) -> list[int]:
    return [index for index in np.argsort(-errors, kind="stable")[:_MOST_MISTAKES].tolist() if errors[index] > 0]


def _classes(scored: Scored, task: Classes, shown: list[int]) -> list[ClassScore]:
    """Those of the classes `shown` that have a row."""
    from torchmetrics.functional import classification

    from branchfit.tasks.scores import class_average_precision

    probabilities = task.probabilities(scored.logits.double())
    all_decided, all_true = task.flags(scored.logits, scored.targets)
    classes = []
    for index in shown:
        decided = all_decided[:, index]
        true = all_true[:, index]
        if not true.any():
            continue
        label = task.labels[index]
        area = float(class_average_precision(probabilities[:, index], true))
        precision, recall, _ = classification.binary_precision_recall_curve(probabilities[:, index], true.long())
        drawn = _corners(recall.numpy())
        score = ClassScore(
            label,
            rows=int(true.sum()),
            precision=float(classification.binary_precision(decided, true)) if decided.any() else None,
            recall=float(classification.binary_recall(decided, true)),
            f1=float(classification.binary_f1_score(decided, true)),
            average_precision=area,
            curve=Line(f"{label} ({area:.1%})", recall.double().numpy()[drawn], precision.double().numpy()[drawn]),
        )
        classes.append(score)
    return classes


def _corners(recall: _Array) -> _Array:
    """The points of a curve to draw: those beside a change in recall, thinned to 300."""
    changes = np.flatnonzero(np.diff(recall))
    corners = np.unique([0, *changes, *(changes + 1), len(recall) - 1])
    thinned = np.linspace(0, len(corners) - 1, 300).round().astype(int)
    return np.unique(corners[thinned])


def _precision_recall(classes: list[ClassScore]) -> Plot:
    curves = [score.curve for score in sorted(classes, key=lambda score: -score.rows)]
    note = "Average precision is in brackets."
    return Plot("Precision and recall", "recall", "precision", curves, note, marks="steps", rates=True)


def _kept(scored: Scored, task: Classes) -> Plot:
    """What is gained by leaving the least confident texts to a person."""
    order = task.confidence(scored.logits).argsort(descending=True, stable=True)
    kept = np.arange(1, len(order) + 1)
    accuracy = task.are_right(scored.logits, scored.targets)[order].numpy().cumsum() / kept
    drawn = np.unique(np.linspace(len(kept) // 20, len(kept) - 1, 100).round().astype(int))
    line = Line("the most confident first", kept[drawn] / len(kept), accuracy[drawn])
    note = "--min-accuracy keeps fewer than this suggests, as it allows for chance."
    return Plot("Asking a person", "share of texts kept", "accuracy on those", [line], note, rates=True)


def _calibration(probabilities: _Array, right: _Array, name: str) -> Plot:
    bins = np.unique((probabilities * _BINS).astype(int).clip(max=_BINS - 1), return_inverse=True)[1]
    rows = np.bincount(bins)
    claimed = np.bincount(bins, probabilities) / rows
    observed = np.bincount(bins, right) / rows
    low, high = np.transpose([wilson(share, count) for share, count in zip(observed, rows, strict=True)])
    errors = np.stack([observed - low, high - observed]).clip(min=0)
    line = Line(f"{_BINS} bins, with 95% intervals", claimed, observed, errors)
    note = "Points under the diagonal are overconfident."
    return Plot("Calibration", name, "share that is right", [line], note, rates=True, diagonal=True)
