"""95% confidence intervals for a task's headline scores."""

import numpy as np
import torch
from torch import Tensor

from branchfit.tasks.base import Metrics, Task

_RESAMPLES = 200
# Past this many logits, smaller resamples stand in for whole ones, and their spread is scaled down.
_MOST_LOGITS = 50_000
# Each resample ranks every label's rows, which with more labels takes minutes.
_MOST_LABELS = 100
_Z = 1.96


def with_intervals(task: Task, logits: Tensor, targets: Tensor) -> Metrics:
    """The metrics, with NAME_low and NAME_high: Wilson's interval for accuracy, and else a bootstrap over rows."""
    scores, rows = task.metrics(logits, targets), len(targets)
    if logits.shape[1] > _MOST_LABELS:
        low, high = wilson(scores["accuracy"], rows)
        return scores | {"accuracy_low": low, "accuracy_high": high}
    size = min(rows, max(2000, _MOST_LOGITS // logits.shape[1]))
    draws = torch.randint(rows, (_RESAMPLES, size), generator=torch.Generator().manual_seed(0))
    resampled = [task.metrics(logits[drawn], targets[drawn]) for drawn in draws]
    for name in filter(scores.__contains__, task.headline):
        score = scores[name]
        values = np.array([again.get(name, score) for again in resampled])
        low, high = score + (np.quantile(values, [0.025, 0.975]) - np.median(values)) * (size / rows) ** 0.5
        if name == "accuracy":
            low, high = wilson(score, rows)
        elif task.rates:
            # Resampling cannot draw a kind of row that the sample missed, so near 0 or 1 it would claim certainty.
            missed = wilson(0, rows)[1]
            low, high = min(low, score * (1 - missed)), max(high, score + (1 - score) * missed)
        low, high = np.clip([low, high], 0, 1) if task.rates else (low, high)
        scores |= {f"{name}_low": round(float(low), 7), f"{name}_high": round(float(high), 7)}
    return scores


def wilson(rate: float, rows: int) -> tuple[float, float]:
    pull = _Z**2 / rows
    reach = (pull * rate * (1 - rate) + pull**2 / 4) ** 0.5
    return (rate + pull / 2 - reach) / (1 + pull), (rate + pull / 2 + reach) / (1 + pull)
