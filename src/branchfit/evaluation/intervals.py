"""95% confidence intervals for a task's headline scores. A group of repeats is one piece of evidence."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from branchfit.data.repeats import members
from branchfit.evaluation.cross_validation import VARIANCE_INFLATION, for_all_the_labels, for_other_class_shares
from branchfit.tasks.base import Metrics, Task

_RESAMPLES = 200
# Past this many logits, smaller resamples stand in for whole ones, and their spread is scaled down.
_MOST_LOGITS = 50_000
# Each resample ranks every label's rows, which with more labels takes minutes.
_MOST_LABELS = 100
_Z = 1.96


def with_intervals(
    task: Task, logits: Tensor, targets: Tensor, groups: Sequence[int] | None = None, folds: int = 0
) -> Metrics:
    """The metrics, with NAME_low and NAME_high: Wilson's interval for accuracy, and else a bootstrap over groups.

    Without `groups`, no row repeats another. `folds` are those of the cross-validation that gave the logits, if any.
    """
    groups = groups or range(len(targets))
    if not folds:
        return _with_sampling_error(task, logits, targets, groups, variance_inflation=1)
    scores = _with_sampling_error(task, logits, targets, groups, VARIANCE_INFLATION)
    return for_all_the_labels(for_other_class_shares(scores, task, logits, targets, groups), folds)


def _with_sampling_error(
    task: Task, logits: Tensor, targets: Tensor, groups: Sequence[int], variance_inflation: float
) -> Metrics:
    scores = task.metrics(logits, targets)
    by_group = members(groups)
    rows = effective_rows([len(group) for group in by_group]) / variance_inflation
    if logits.shape[1] > _MOST_LABELS:
        low, high = wilson(scores["accuracy"], rows)
        return scores | {"accuracy_low": low, "accuracy_high": high}
    share = min(1, max(2000, _MOST_LOGITS // logits.shape[1]) / len(targets))
    size = max(1, round(share * len(by_group)))
    resampled = [task.metrics(logits[drawn], targets[drawn]) for drawn in _resamples(by_group, size)]
    reach = (variance_inflation * size / len(by_group)) ** 0.5
    for name in filter(scores.__contains__, task.headline):
        score = scores[name]
        values = np.array([again.get(name, score) for again in resampled])
        low, high = score + (np.quantile(values, [0.025, 0.975]) - np.median(values)) * reach
        if name == "accuracy":
            low, high = wilson(score, rows)
        elif task.rates:
            # Resampling cannot draw a kind of row that the sample missed, so near 0 or 1 it would claim certainty.
            missed = wilson(0, rows)[1]
            low, high = min(low, score * (1 - missed)), max(high, score + (1 - score) * missed)
        low, high = np.clip([low, high], 0, 1) if task.rates else (low, high)
        scores |= {f"{name}_low": round(float(low), 7), f"{name}_high": round(float(high), 7)}
    return scores


def _resamples(by_group: list[list[int]], size: int) -> Iterator[Tensor]:
    """The rows of `size` groups, drawn with replacement."""
    for drawn in torch.randint(len(by_group), (_RESAMPLES, size), generator=torch.Generator().manual_seed(0)):
        yield torch.tensor([row for group in drawn.tolist() for row in by_group[group]])


def effective_rows(sizes: Sequence[int]) -> float:
    """How many independent rows would tell as much as groups of these sizes (Kish, 1965)."""
    return sum(sizes) ** 2 / sum(size**2 for size in sizes)


def wilson(rate: float, rows: float) -> tuple[float, float]:
    pull = _Z**2 / rows
    reach = (pull * rate * (1 - rate) + pull**2 / 4) ** 0.5
    return (rate + pull / 2 - reach) / (1 + pull), (rate + pull / 2 + reach) / (1 + pull)
