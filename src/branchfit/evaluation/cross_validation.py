"""What an interval must allow for when its rows were scored by cross-validation, and not by the saved model.

- The folds' models learned from one another's rows, so their errors are correlated (Bates et al., 2021).
- They learned fewer rows than the saved model, which makes the score too low.
- Stratified folds hand them the classes' shares of the very rows that they are scored on, which makes it too high.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from branchfit.data.repeats import representatives
from branchfit.tasks.base import Metrics, Task
from branchfit.tasks.single_label import SingleLabel

VARIANCE_INFLATION = 1.5
"""Over that of independent rows. It was 0.9 to 1.4 in simulations with 24 and 100 labels of SST-5 and Subj."""

# Error is taken to fall as this power of the number of labels.
_LEARNING_EXPONENT = 0.25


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
