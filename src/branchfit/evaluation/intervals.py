"""95% confidence intervals for a task's headline scores. A group of repeats is one piece of evidence.

An interval must allow for more when the rows were scored by cross-validation, and not by the saved model:

- The folds' models learned from one another's rows, so their errors are correlated (Bates et al., 2021).
- They learned fewer rows than the saved model, which makes the score too low.
- Stratified folds hand them the classes' shares of the very rows that they are scored on, which makes it too high.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from branchfit.data.repeats import members, representatives
from branchfit.evaluation.bootstrap import draws, resampled_scores
from branchfit.tasks.base import Metrics, Task
from branchfit.tasks.single_label import SingleLabel

_RESAMPLES = 200
# Past this many logits, smaller resamples stand in for whole ones, and their spread is scaled down.
_MOST_LOGITS = 50_000
# Each resample ranks every label's rows, which with more labels takes minutes.
_MOST_LABELS = 100
_Z = 1.96
# Of cross-validation, over independent rows. It was 0.9 to 1.4 in simulations with 24 and 100 labels of SST-5 and Subj.
_VARIANCE_INFLATION = 1.5
# Error is taken to fall as this power of the number of labels.
_LEARNING_EXPONENT = 0.25


def with_intervals(
    task: Task, logits: Tensor, targets: Tensor, groups: Sequence[int] | None = None, folds: int = 0
) -> Metrics:
    """The metrics, with NAME_low and NAME_high: Wilson's interval for accuracy, and else a bootstrap over groups.

    Without `groups`, no row repeats another. `folds` are those of the cross-validation that gave the logits, if any.
    """
    groups = groups or range(len(targets))
    if not folds:
        return _with_sampling_error(task, logits, targets, groups, variance_inflation=1)
    scores = _with_sampling_error(task, logits, targets, groups, _VARIANCE_INFLATION)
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


def for_all_the_labels(scores: Metrics, folds: int) -> Metrics:
    """Stretch each interval's better end, to hold the score of the model that learns the left-out fold too."""
    error_left = (1 - 1 / folds) ** _LEARNING_EXPONENT
    stretched = dict(scores)
    for key, end in scores.items():
        if key in ("mae_low", "rmse_low"):
            stretched[key] = round(end * error_left**0.5, 7)
        elif key.endswith("_high") and key not in ("mae_high", "rmse_high"):
            stretched[key] = round(1 - (1 - end) * error_left, 7)
    return stretched


def for_other_class_shares(
    scores: Metrics, task: Task, logits: Tensor, targets: Tensor, groups: Sequence[int]
) -> Metrics:
    """Lower each interval's low end by what the score loses when no row counts towards its own class's share.

    That is several points for a weak model with a handful of rows a class, and next to nothing for most others.
    """
    if not isinstance(task, SingleLabel):
        return scores
    class_rows = targets[representatives(groups)].bincount(minlength=len(task.labels))[targets].clamp(min=2)
    unaided = logits.clone()
    unaided[torch.arange(len(targets)), targets] -= (class_rows / (class_rows - 1)).log()
    lowered = dict(scores)
    for name, score in task.metrics(unaided, targets).items():
        if f"{name}_low" in scores:
            loss = max(scores[name] - score, 0)
            lowered[f"{name}_low"] = round(max(scores[f"{name}_low"] - loss, 0), 7)
    return lowered


def effective_rows(sizes: Sequence[int]) -> float:
    """How many independent rows would tell as much as groups of these sizes (Kish, 1965)."""
    return sum(sizes) ** 2 / sum(size**2 for size in sizes)


def wilson(rate: float, rows: float) -> tuple[float, float]:
    pull = _Z**2 / rows
    reach = (pull * rate * (1 - rate) + pull**2 / 4) ** 0.5
    return (rate + pull / 2 - reach) / (1 + pull), (rate + pull / 2 + reach) / (1 + pull)
