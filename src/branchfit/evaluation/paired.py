"""Whether one system's lead over another on the same rows may be chance, by a paired permutation test.

If neither were better, their answers to any group of repeats could as well be swapped. The p-value is the share of such
swaps that give a lead at least as large, either way. For accuracy on distinct texts, that is McNemar's exact test.
"""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from branchfit.tasks.base import Classes, Task
from branchfit.tasks.multi_label import MultiLabel

_PERMUTATIONS = 2000
# Bounds the memory of the swaps.
_AT_ONCE = 50
# Equal leads may differ by a rounding error.
_TOLERANCE = 1 - 1e-9

System = tuple[Task, Tensor]
"""A task, with that system's threshold, and its logits."""


def p_value(first: System, second: System, targets: Tensor, groups: Sequence[int]) -> float:
    """Of the difference in the first headline score."""
    ours, theirs = (_group_sums(system, targets, groups) for system in (first, second))
    our_total = ours.sum(0)
    their_total = theirs.sum(0)
    differences = (theirs - ours)[(theirs != ours).any(1)]
    random = np.random.default_rng(0)
    batches = range(_PERMUTATIONS // _AT_ONCE)
    swapped = np.concatenate([random.integers(2, size=(_AT_ONCE, len(differences))) @ differences for _ in batches])
    leads = _ratio(our_total + swapped) - _ratio(their_total - swapped)
    as_large = np.abs(leads) >= _TOLERANCE * abs(_ratio(our_total) - _ratio(their_total))
    return round((1 + int(as_large.sum())) / (1 + _PERMUTATIONS), 4)


def _ratio(sums: NDArray[np.float64]) -> NDArray[np.float64]:
    return sums[..., 0] / np.maximum(sums[..., 1], 1)


def _group_sums(system: System, targets: Tensor, groups: Sequence[int]) -> NDArray[np.float64]:
    """[groups, 2]. Micro F1 and accuracy are ratios of two sums over rows, and R² follows the mean squared error."""
    task, logits = system
    denominators = torch.ones(len(targets))
    if isinstance(task, MultiLabel):
        chosen, _ = task.flags(logits, targets)
        numerators = 2 * (chosen & targets).sum(1)
        denominators = chosen.sum(1) + targets.sum(1)
    elif isinstance(task, Classes):
        numerators = task.are_right(logits, targets)
    else:
        numerators = (logits[:, 0].double() - targets).square()
    return np.stack([np.bincount(groups, by_row.double().numpy()) for by_row in (numerators, denominators)], 1)
