"""Check a changed head against the old one, on the clusters of its training rows."""

from collections import Counter
from typing import NamedTuple

from torch import Tensor

from branchfit.fitting.corrections.change import padded
from branchfit.fitting.corrections.redefinition import Answer, answers
from branchfit.nn.summary import Clusters
from branchfit.tasks.base import CERTAIN, Classes
from branchfit.tasks.multi_label import MultiLabel

# A class of fewer rows, or an answer that the head half believed, may well have been wrong.
_FEWEST_ROWS = 8
_LEAST_DOUBT = 0.8


class Move(NamedTuple):
    """Most training rows that got one answer now get another."""

    old: Answer
    new: Answer
    is_drastic: bool
    """The old head had good grounds for its answer, and no new class explains the change."""


def moves(task: Classes, clusters: Clusters, new_logits: Tensor) -> list[Move]:
    old_logits = clusters.outputs.logits
    new_classes = set(task.labels[old_logits.shape[1] :])
    before = padded(old_logits, len(task.labels), -CERTAIN)
    after = _overturned_alone(task, clusters.rows, before, new_logits) if isinstance(task, MultiLabel) else new_logits
    doubts = task.doubts(before, task.chosen(after))
    are_kept = task.are_right(before, task.chosen(after))
    pairs = zip(answers(task, old_logits), answers(task, new_logits), strict=True)
    sizes: Counter[Answer] = Counter()
    against_belief: Counter[Answer] = Counter()
    destinations: dict[Answer, Counter[Answer]] = {}
    for (old, new), rows, doubt, is_kept in zip(pairs, clusters.rows.tolist(), doubts.tolist(), are_kept, strict=True):
        sizes[old] += rows
        if not is_kept:
            destinations.setdefault(old, Counter())[new] += rows
            if doubt >= _LEAST_DOUBT and new_classes.isdisjoint(new):
                against_belief[old] += rows
    return [
        Move(old, moved_to.most_common(1)[0][0], against_belief[old] >= max(_FEWEST_ROWS, sizes[old] / 2))
        for old, moved_to in destinations.items()
        if moved_to.total() >= sizes[old] / 2
    ]


def _overturned_alone(task: MultiLabel, rows: Tensor, before: Tensor, after: Tensor) -> Tensor:
    """The new logits of each label that most of its rows lose, or that most of all rows gain, and the old of the rest.

    Any learning adds a label to one cluster or takes it from another, which is no change of meaning.
    """
    had = task.chosen(before).float()
    has = task.chosen(after).float()
    is_lost = rows @ (had * (1 - has)) >= (rows @ had / 2).clamp(min=1)
    has_spread = rows @ ((1 - had) * has) >= rows.sum() / 2
    return after.where(is_lost | has_spread, before)
