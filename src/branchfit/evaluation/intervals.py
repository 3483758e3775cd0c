"""95% confidence intervals for a task's headline scores. A group of repeats is one piece of evidence."""

from collections.abc import Sequence

import numpy as np
from torch import Tensor

from branchfit.data.repeats import members
from branchfit.evaluation.bootstrap import draws, resampled_scores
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
    sizes = [len(group) for group in members(groups)]
    rows = effective_rows(sizes) / variance_inflation
    if logits.shape[1] > _MOST_LABELS:
        low, high = wilson(scores["accuracy"], rows)
        return scores | {"accuracy_low": low, "accuracy_high": high}
    share = min(1, max(2000, _MOST_LOGITS // logits.shape[1]) / len(targets))
    size = max(1, round(share * len(sizes)))
    resampled = resampled_scores(task, logits, targets, draws(groups, _RESAMPLES, size))
    reach = (variance_inflation * size / len(sizes)) ** 0.5
    for name in filter(scores.__contains__, task.headline):
        score = scores[name]
        if name == "accuracy":
            low, high = wilson(score, rows)
        else:
            values = resampled[name].nan_to_num(score).numpy()
            low, high = score + (np.quantile(values, [0.025, 0.975]) - np.median(values)) * reach
        if task.rates and name != "accuracy":
            # Resampling cannot draw a kind of row that the sample missed, so near 0 or 1 it would claim certainty.
            missed = wilson(0, rows)[1]
            low = min(low, score * (1 - missed))
            high = max(high, score + (1 - score) * missed)
        low, high = np.clip([low, high], 0, 1) if task.rates else (low, high)
        scores |= {f"{name}_low": round(float(low), 7), f"{name}_high": round(float(high), 7)}
    return scores


def effective_rows(sizes: Sequence[int]) -> float:
    """How many independent rows would tell as much as groups of these sizes (Kish, 1965)."""
    return sum(sizes) ** 2 / sum(size**2 for size in sizes)


def wilson(rate: float, rows: float) -> tuple[float, float]:
    pull = _Z**2 / rows
    reach = (pull * rate * (1 - rate) + pull**2 / 4) ** 0.5
    return (rate + pull / 2 - reach) / (1 + pull), (rate + pull / 2 + reach) / (1 + pull)
