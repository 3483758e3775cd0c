"""Every reported score, from torchmetrics. It takes seconds to import, so import this module only to score.

Each function takes a task, its logits and its targets, and gives None where those rows have no such score. None of them
starts a collective, so one rank can call it alone. torchmetrics guesses whether numbers are logits, so it is given only
decisions and probabilities.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torchmetrics.functional import classification, regression

# A task imports this module, and so cannot be imported by it.
AnyTask = Any

CALIBRATION_BINS = 15

# torchmetrics takes any sum of squares under 1e-4 for 0, so R² is computed on values that are given this spread.
_SPREAD_FOR_R2 = 1000


def accuracy(task: AnyTask, logits: Tensor, targets: Tensor) -> Tensor:
    """The share of rows whose whole set of labels is right."""
    decided, true = task.flags(logits, targets)
    return classification.multilabel_exact_match(decided, true, true.shape[1], validate_args=False)


def micro_f1(task: AnyTask, logits: Tensor, targets: Tensor) -> Tensor:
    decided, true = task.flags(logits, targets)
    return classification.binary_f1_score(decided, true, validate_args=False)


def macro_f1(task: AnyTask, logits: Tensor, targets: Tensor) -> Tensor:
    """Over the classes that are true or decided in some row."""
    decided, true = task.flags(logits, targets)
    # The multiclass form would count every pair of classes, which with 10,000 takes 800 MB.
    by_class = classification.multilabel_f1_score(decided, true, true.shape[1], average=None, validate_args=False)
    n_present = int((decided | true).any(0).sum())
    return by_class.double().sum() / max(n_present, 1)


def average_precision(task: AnyTask, logits: Tensor, targets: Tensor) -> Tensor | None:
    """The mean over the ranked classes that have a true row."""
    _, true = task.flags(logits, targets)
    probabilities = task.probabilities(logits.double())
    present = true.any(0).tolist()
    by_class = [class_average_precision(probabilities[:, at], true[:, at]) for at in task.ranked if present[at]]
    return torch.stack(by_class).mean() if by_class else None


def class_average_precision(probabilities: Tensor, true: Tensor) -> Tensor:
    """Of one class, which must have a true row."""
    # The rows under the last true one cannot change it. With many classes they are most of the sorting.
    kept = ~(probabilities < probabilities[true].min())
    score = classification.binary_average_precision(probabilities[kept], true[kept], validate_args=False)
    # It is summed in fp32, where a perfect ranking can give 1.0000001.
    return score.double().round(decimals=6)


def calibration_error(task: AnyTask, logits: Tensor, targets: Tensor) -> Tensor:
    confidence, likeliest = task.probabilities(logits.double()).max(1)
    right = likeliest == targets
    return classification.binary_calibration_error(confidence, right, CALIBRATION_BINS, validate_args=False)


def mae(task: AnyTask, logits: Tensor, targets: Tensor) -> Tensor:
    return regression.mean_absolute_error(logits[:, 0].double(), targets.double())


def rmse(task: AnyTask, logits: Tensor, targets: Tensor) -> Tensor:
    return regression.mean_squared_error(logits[:, 0].double(), targets.double(), squared=False)


def r2(task: AnyTask, logits: Tensor, targets: Tensor) -> Tensor | None:
    if targets.min() == targets.max():
        return None
    spread, mean = torch.std_mean(targets.double())
    scale = _SPREAD_FOR_R2 / spread
    return regression.r2_score((logits[:, 0].double() - mean) * scale, (targets.double() - mean) * scale)


SCORES: dict[str, Callable[[AnyTask, Tensor, Tensor], Tensor | None]] = {
    score.__name__: score
    for score in (accuracy, micro_f1, macro_f1, average_precision, calibration_error, mae, rmse, r2)
}
