"""What a head can learn from its mistakes, when the texts that it got right were not sent.

Taken as they are, such rows teach that the head is always wrong. Two things in them are free of that bias:

- Which of the other classes a text has. That is the likelihood of its label, given that the old answer is wrong.
  Among several labels, it is that of each label in a row that another wrong label would have got sent.
- How the text differs from all the clusters of training rows. Along the clusters, a mistake lies among right answers.

A user may also report some classes and not others. As in a case-control study, that only shifts each class's logit.
"""

from collections.abc import Callable
from functools import partial
from math import log

import torch
from torch import Tensor
from torch.nn import functional

from branchfit.fitting.corrections.change import Corrections, padded
from branchfit.nn.summary import Clusters
from branchfit.nn.terms import unit_centred
from branchfit.tasks.base import CERTAIN, Classes
from branchfit.tasks.multi_label import MultiLabel

# The second kind of lesson keeps a little bias, which would add up over more rows than these.
_MOST_ROWS_APART = 40
_RIDGE = 0.02
# A class may have this many times its share of the mistakes, or as many times less, without the user having chosen so.
_USUAL_FACTOR = 2
_TINY = 1e-6

Loss = Callable[[Tensor, Tensor], Tensor]
"""Of a change's weight and bias."""


def mistake_loss(task: Classes, clusters: Clusters, mistakes: Corrections, centre: Tensor) -> Loss:
    logits = padded(mistakes.outputs.logits, len(task.labels), -CERTAIN)
    old_answers = task.chosen(logits)
    as_sent = logits + _selection(task, clusters, mistakes.targets)
    features = unit_centred(mistakes.outputs.means, centre)

    if isinstance(task, MultiLabel):
        is_wrong = (old_answers != mistakes.targets).float()
        has_other_wrong = (is_wrong.sum(1, keepdim=True) > is_wrong).float()
        return lambda weight, bias: functional.binary_cross_entropy_with_logits(
            as_sent + features @ weight + bias, mistakes.targets.float(), has_other_wrong, reduction="sum"
        )

    without_old_answer = as_sent - CERTAIN * task.memberships(old_answers)
    apart = apart_from(clusters, features, centre)
    # The mistakes of an unsure head are mostly chance.
    weight_apart = float(task.confidence(logits).mean()) ** 2 * min(1, _MOST_ROWS_APART / len(logits))
    summed = partial(functional.cross_entropy, target=mistakes.targets, reduction="sum")
    return lambda weight, bias: (
        summed(without_old_answer + features @ weight + bias) + weight_apart * summed(as_sent + apart @ weight)
    )


def _selection(task: Classes, clusters: Clusters, targets: Tensor) -> Tensor:
    """The log of how much each class was favoured in the sending. One that was never sent gets no lesson."""
    classes = len(task.labels)
    logits = padded(clusters.outputs.logits, classes, -CERTAIN)
    typical = task.probabilities(logits) if isinstance(task, MultiLabel) else task.memberships(task.chosen(logits))
    trained = clusters.rows @ typical + 1
    sent = task.memberships(targets)[:, :classes].sum(0)
    ratios = (sent / sent.sum().clamp(min=1)) / (trained / trained.sum())
    return functional.softshrink(ratios.clamp(min=_TINY).log(), log(_USUAL_FACTOR))


def apart_from(clusters: Clusters, features: Tensor, centre: Tensor) -> Tensor:
    """What a ridge regression on the clusters leaves of each text's features."""
    basis = unit_centred(clusters.outputs.means, centre)
    gram = basis.T @ basis + _RIDGE * torch.eye(basis.shape[1])
    residuals: Tensor = _RIDGE * torch.linalg.solve(gram, features.T).T
    return residuals
