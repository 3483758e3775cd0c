"""The headline scores of many resamples at once, for the width of an interval.

A resample is a count of how often each row was drawn, so its sums over rows are one product of matrices. torchmetrics
takes no such counts, and its batched forms are slower than a loop. The tests hold each resample's scores equal to what
it gives for the drawn rows.
"""

from collections.abc import Iterable, Iterator, Sequence

import torch
from torch import Tensor

from branchfit.tasks.base import Classes, Task

# Bounds the memory of a batch of resamples.
_MOST_COUNTS = 5_000_000


def draws(groups: Sequence[int], n_resamples: int, size: int) -> Iterator[Tensor]:
    """Batches of counts [rows, resamples]. Each resample is `size` whole groups, drawn with replacement."""
    numbers: dict[int, int] = {}
    group_of_row = torch.tensor([numbers.setdefault(group, len(numbers)) for group in groups])
    drawn = torch.randint(len(numbers), (n_resamples, size), generator=torch.Generator().manual_seed(0))
    for batch in drawn.T.split(max(1, _MOST_COUNTS // len(groups)), dim=1):
        group_counts = torch.zeros(len(numbers), batch.shape[1]).scatter_add_(0, batch, torch.ones(batch.shape))
        yield group_counts[group_of_row]


def resampled_scores(task: Task, logits: Tensor, targets: Tensor, batches: Iterable[Tensor]) -> dict[str, Tensor]:
    """By name, the score of each resample, or NaN where it has none."""
    parts = []
    for counts in batches:
        drawn = counts.any(1)
        sample = (logits[drawn], targets[drawn], counts[drawn])
        parts.append(_class_scores(task, *sample) if isinstance(task, Classes) else _regression_scores(*sample))
    return {name: torch.cat([part[name] for part in parts]).double() for name in parts[0]}


def _class_scores(task: Classes, logits: Tensor, targets: Tensor, counts: Tensor) -> dict[str, Tensor]:
    decided, true = task.flags(logits, targets)
    hits = (decided & true).float().T @ counts
    either = (decided.float() + true).T @ counts
    probabilities = task.probabilities(logits.double())
    precisions = [_average_precision(probabilities[:, at], true[:, at], counts) for at in task.ranked]
    return {
        "micro_f1": 2 * hits.sum(0) / either.sum(0).clamp(min=1),
        "macro_f1": (2 * hits / either).nanmean(0).nan_to_num(),
        "average_precision": torch.stack(precisions).nanmean(0),
    }


def _average_precision(probabilities: Tensor, true: Tensor, counts: Tensor) -> Tensor:
    """The mean, over the true rows, of the share of true rows among all that score as high."""
    cuts = (-probabilities[true]).unique()
    first_cut_passed = torch.searchsorted(cuts, -probabilities)
    # The last line holds the rows that pass no cut.
    zeros = torch.zeros(len(cuts) + 1, counts.shape[1])
    rows = zeros.index_add(0, first_cut_passed, counts)
    true_rows = zeros.index_add(0, first_cut_passed[true], counts[true])
    precision = true_rows.cumsum(0) / rows.cumsum(0).clamp(min=1)
    return (precision * true_rows).sum(0) / true_rows.sum(0)


def _regression_scores(logits: Tensor, targets: Tensor, counts: Tensor) -> dict[str, Tensor]:
    shares = counts.double() / counts.sum(0)
    errors = logits[:, 0].double() - targets
    squared_error = errors.square() @ shares
    # From a value that the resample has, so that the variance of equal values is exactly 0.
    deviations = targets.double()[:, None] - targets[counts.argmax(0)]
    variance = (deviations.square() * shares).sum(0) - (deviations * shares).sum(0).square()
    return {
        "mae": errors.abs() @ shares,
        "rmse": squared_error.sqrt(),
        "r2": torch.where(variance > 0, 1 - squared_error / variance, torch.nan),
    }
