"""Names: the likeness of a text to each class's name. It needs no label.

    logit(c) = z·(n(c) − the mean of n) ÷ spread

n(c) is the unit mean state of the name of class c. The spread is the root mean square of the numerator over some texts.
"""

import torch
from torch import Tensor
from torch.nn import functional

from branchfit.fitting.parts.mean import Projection
from branchfit.tasks.base import Task

NEGLIGIBLE = 1e-4


def fit_names(name_means: Tensor, vectors: Tensor) -> Projection:
    """From the names' mean states [classes, width]. Its logits for these `vectors` have a spread of 1."""
    unit = functional.normalize(name_means)
    return with_unit_spread((unit - unit.mean(0)).T, vectors)


def with_unit_spread(weight: Tensor, vectors: Tensor) -> Projection:
    """Scaled so that its logits for `vectors` have a spread of 1. If they have none, it adds nothing."""
    spread = (vectors @ weight).square().mean().sqrt()
    return Projection(weight / spread if spread > NEGLIGIBLE else torch.zeros_like(weight))


def skill_score(logits: Tensor, task: Task, targets: Tensor) -> float:
    """How much better than chance the likeliest class is, from 0 to 1. The logits must not have learned the targets."""
    truth = task.memberships(targets)[:, : logits.shape[1]] > 0
    accuracy = truth.gather(1, logits.argmax(1, keepdim=True)).float().mean()
    chance = truth.float().mean()
    return float(((accuracy - chance) / (1 - chance).clamp(min=1e-6)).clamp(min=0))


def ranking_skill(logits: Tensor, targets: Tensor) -> float:
    """Under `multi_label`, from 0 to 1: how well each label's logit ranks its own rows first, as the mean of 2·AUC − 1.

    `skill_score` would judge all the names by the commonest labels, such as "Other", whose names say least.
    """
    truth = targets[:, : logits.shape[1]].float()
    having = truth.sum(0)
    pairs = having * (len(truth) - having)
    ordered = logits.T.contiguous().sort().values
    lower, not_higher = (torch.searchsorted(ordered, logits.T.contiguous(), right=right).T for right in (False, True))
    # The rows below each row, less those above it.
    leads = ((lower + not_higher - len(truth)) * truth).sum(0)
    return float((leads / pairs)[pairs > 0].mean().nan_to_num().clamp(min=0))
