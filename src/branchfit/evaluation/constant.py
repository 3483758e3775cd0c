"""The baseline that ignores the text."""

import torch
from torch import Tensor

from branchfit.tasks.base import Task
from branchfit.tasks.multi_label import MultiLabel


def constant_answers(task: Task, train: Tensor, rows: int) -> tuple[Task, Tensor]:
    """A task and `rows` logits that give the one answer that does best on the `train` targets by the first score."""
    task, logits = task.unweighted().untuned(), task.constant_logits(train)
    if isinstance(task, MultiLabel):
        # Labels are mostly rarer than one half, so their own probabilities would choose none.
        logits = torch.where(_best_label_set(train), 1.0, -1.0)
    return task, logits.expand(rows, -1)


def _best_label_set(targets: Tensor) -> Tensor:
    """For micro-F1 it is the k commonest labels, for some k."""
    counts, order = targets.sum(0).sort(descending=True, stable=True)
    sizes = torch.arange(1, len(counts) + 1)
    f1 = 2 * counts.cumsum(0) / (sizes * len(targets) + counts.sum())
    return order.argsort() <= f1.argmax()
