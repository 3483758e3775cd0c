"""A step's loss for the heads that take it."""

from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from branchfit.fitting.head_groups import HeadJob


class PooledRows(NamedTuple):
    job: HeadJob
    rows: list[int]
    vectors: Tensor
    """[rows, width], with the head's extra loss as one more column."""


def heads_loss(pooled: Iterable[PooledRows], label_smoothing: float) -> tuple[Tensor, Tensor]:
    """The sum to minimise, and the heads' mean task loss to report."""
    losses, penalties = [], []
    for job, rows, vectors in pooled:
        logits = job.readout.classify(vectors[:, :-1])
        losses.append(job.task.loss(logits, job.targets[rows].to(logits.device), label_smoothing))
        penalties.append(vectors[:, -1].mean())
    return torch.stack(losses + penalties).sum(), torch.stack(losses).mean()
