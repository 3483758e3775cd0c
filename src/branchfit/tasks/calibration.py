"""Fitting a few numbers to held-out rows: a calibration, and decision thresholds."""

import inspect
from collections.abc import Callable

import torch
from torch import Tensor
from torch.optim import LBFGS

# How far a log-scale or a shift is expected to be from 0. It keeps a handful of rows, all of them
# right, from making every probability 0 or 1.
_PRIOR_SPREAD = 0.4
# A model that has seen two rows of a label is blind to most of its wordings, so it expects too high an F1.
_MISSED_ROWS = (8, 4, 2, 1, 0)
_MOST_MICRO_F1_LOST = 0.01


class Lbfgs(LBFGS):
    """PyTorch's own imports its compiler, which takes a second, only to hide this method from it."""

    add_param_group = inspect.unwrap(LBFGS.add_param_group)


def most_likely(summed_loss: Callable[[Tensor], Tensor], count: int) -> Tensor:
    """The `count` numbers that minimise a negative log-likelihood, under a normal prior around 0."""
    with torch.enable_grad():
        values = torch.zeros(count, dtype=torch.float64, requires_grad=True)
        optimiser = Lbfgs([values], max_iter=30, line_search_fn="strong_wolfe")

        def evaluate() -> Tensor:
            values.grad = None
            loss = summed_loss(values) + (values / _PRIOR_SPREAD).square().sum() / 2
            loss.backward()
            return loss

        optimiser.step(evaluate)
    return values.detach().float()


def best_threshold(probabilities: Tensor, truth: Tensor, both_classes: bool) -> float:
    """The threshold with the best F1: of the positives, or its mean over both classes.

    A row counts half as its label and half as its calibrated probability, which smooths the steps
    that a few rows would leave in the curve.
    """
    ranked, order = probabilities.double().flatten().sort(descending=True)
    positive = (truth.flatten()[order] + ranked) / 2
    rows, chosen, hits = len(ranked), torch.arange(1, len(ranked) + 1), positive.cumsum(0)
    scores = 2 * hits / (chosen + hits[-1])
    if both_classes:
        scores += 2 * (rows - chosen - hits[-1] + hits) / (2 * rows - chosen - hits[-1])
    # A cut can only fall between two different probabilities.
    cuts = (ranked[:-1] > ranked[1:]).nonzero()[:, 0]
    if not len(cuts):
        return 0.5
    best = int(cuts[scores[cuts].argmax()])
    return min(max(float(ranked[best : best + 2].mean()), 1e-6), 1 - 1e-6)


def label_thresholds(probabilities: Tensor, truth: Tensor, common: float) -> Tensor:
    """A threshold for each label, which aims at the sum of micro and macro F1. `common` is the best for micro F1.

    An F1 is highest where the threshold is half of it (Lipton et al., 2014). A label weighs in micro F1 by its rows,
    and in macro F1 as much as any other. So its own best threshold is shrunk towards the common one by

        rows / (rows + the mean label's rows)

    A label's F1 is the one that its probabilities expect, since the two or three rows of a rare label tell less.
    It allows for as many more rows that the model misses as micro F1 can bear.
    """
    expected_hits = probabilities.double().sort(0, descending=True).values.cumsum(0)
    given = torch.arange(1, len(probabilities) + 1)[:, None]
    rows = (truth.sum(0) + expected_hits[-1]) / 2
    shrinkage = rows / (rows + rows.mean()).clamp(min=1e-12)
    positive = (truth + probabilities) / 2

    def micro_f1(thresholds: Tensor | float) -> float:
        chosen = probabilities >= thresholds
        return float(2 * positive[chosen].sum() / (chosen.sum() + positive.sum()))

    least_micro_f1 = micro_f1(common) - _MOST_MICRO_F1_LOST
    for missed in _MISSED_ROWS:
        best_f1 = (2 * expected_hits / (given + expected_hits[-1] + missed)).amax(0)
        thresholds = (best_f1 / 2).lerp(torch.full_like(best_f1, common), shrinkage).clamp(1e-4, 1 - 1e-4)
        if micro_f1(thresholds) >= least_micro_f1:
            break
    return thresholds
