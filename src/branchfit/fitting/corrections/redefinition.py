"""Whether corrections give a class a new meaning, or only mend mistakes.

Their number cannot tell, since people send only what was wrong. Where they lie can: a reliable head errs at the edge of
a class, whereas the texts of a class that has a new meaning are a random draw from it.
"""

from collections import Counter
from collections.abc import Collection, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from branchfit.fitting.corrections.change import Corrections, padded
from branchfit.nn.readout import Outputs
from branchfit.nn.summary import Summary
from branchfit.tasks.base import CERTAIN, Classes, Task

Answer = tuple[str, ...]
"""The classes that a text gets."""

_FEWEST_ROWS = 12
# For each correction that says otherwise.
_ROWS_THAT_AGREE = 4
# A head that is less sure errs all over a class, so its mistakes look like a random draw too.
_MOST_DOUBT = 0.2
_LEAST_DOUBT = 1e-6
# How far new texts of a class may lie from its training rows. It shrinks with their number: few are fitted closely.
_LOG_DOUBT_WITH_ONE_ROW = 10
_DISPLACEMENT_WITH_ONE_ROW = 4
_DISPLACEMENT_WITH_MANY_ROWS = 0.03
_MOST_IN_ALL = 1.8


class Abandoned(NamedTuple):
    """An answer that many corrections replace with one other, and that hardly any gives."""

    answer: Answer
    replacement: Answer
    rows: list[int]


def answers(task: Task, logits: Tensor) -> list[Answer]:
    """The logits may lack the task's new classes."""
    decisions = task.decide(padded(logits, len(task.labels), -CERTAIN))
    return [tuple(task.classes(decision)) for decision in decisions]


def redefined_answers(summary: Summary | None, task: Task, given: Corrections, named: Collection[str]) -> set[Answer]:
    """Those with a class that the user has `named`, and those for which the corrections are evidence."""
    if not isinstance(task, Classes):
        return set()
    of_clusters = answers(task, summary.clusters.outputs.logits) if summary else []
    in_use = {*answers(task, given.outputs.logits), *of_clusters}
    redefined = {answer for answer in in_use if not set(answer).isdisjoint(named)}
    abandoned = abandoned_answers(task, given)
    # A class that is given a wider meaning takes texts from others.
    redefined.update(answer for answer, replacement, _ in abandoned if not set(replacement).isdisjoint(named))
    # Without held-out rows a head is not calibrated, and its confidence shows nothing.
    if summary is None or not summary.evidence.cut_offs:
        return redefined
    clusters = summary.clusters
    for answer, _, rows in abandoned:
        members = among(of_clusters, {answer})
        of_class = clusters.outputs.rows(members)
        if members.any() and _is_random_draw(task, given.outputs.rows(rows), of_class, clusters.rows[members]):
            redefined.add(answer)
    return redefined


def abandoned_answers(task: Task, given: Corrections) -> list[Abandoned]:
    old = answers(task, given.outputs.logits)
    new = answers(task, task.certain_logits(given.targets))
    moves = [move for move in zip(old, new, strict=True) if move[0] != move[1]]
    taken_from = Counter(source for source, _ in moves)
    given_to = Counter(new)
    abandoned = []
    for (source, target), count in Counter(moves).items():
        against = taken_from[source] - count + given_to[source]
        if count >= max(_FEWEST_ROWS, _ROWS_THAT_AGREE * against):
            rows = [row for row in range(len(old)) if (old[row], new[row]) == (source, target)]
            abandoned.append(Abandoned(source, target, rows))
    return abandoned


def among(candidates: Sequence[Answer], chosen: Collection[Answer]) -> Tensor:
    return torch.tensor([answer in chosen for answer in candidates], dtype=torch.bool)


def _is_random_draw(task: Classes, drawn: Outputs, clusters: Outputs, sizes: Tensor) -> bool:
    """Whether the head is about as sure of these texts as of a class's clusters, and they lie around its centre.

    Copies of a text, one campaign or one topic vary little and lie to one side, so they fail the second.
    """
    count = len(drawn.means)
    trained = sizes.sum()
    doubts = _doubts(task, drawn)
    two_standard_errors = 2 * doubts.log().std() / count**0.5
    more_doubt = doubts.log().mean() + two_standard_errors - sizes @ _doubts(task, clusters).log() / trained
    offset = drawn.means.mean(0) - sizes @ clusters.means / trained
    displacement = offset.square().sum() / drawn.means.var(0).sum() - 1 / count
    allowed_doubt = _LOG_DOUBT_WITH_ONE_ROW / trained.sqrt()
    allowed_displacement = _DISPLACEMENT_WITH_MANY_ROWS + _DISPLACEMENT_WITH_ONE_ROW / trained
    in_all = more_doubt.clamp(min=0) / allowed_doubt + displacement / allowed_displacement
    return bool(doubts.median() <= _MOST_DOUBT and in_all <= _MOST_IN_ALL)


def _doubts(task: Classes, outputs: Outputs) -> Tensor:
    confidence = task.confidence(padded(outputs.logits, len(task.labels), -CERTAIN))
    return (1 - confidence).clamp(min=_LEAST_DOUBT).float()
