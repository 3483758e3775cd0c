"""Add to a finished hybrid head the classes that have a name and no row.

    logit = sharpness · likeness to the name / the spread of that likeness + bias

The held-out rows are all of other classes. They cannot show how well the new one is found, but they do show what it
would cost, so the bias is the highest at which it takes only a small share of them. The other logits do not change.
"""

from collections.abc import Sequence

import torch
from scipy.special import stdtrit
from torch import Tensor
from torch.nn import functional

from branchfit.features.pooling import joined_means, read_outputs
from branchfit.fitting.calibration import round_as_saved
from branchfit.fitting.parts.hybrid import Member
from branchfit.nn.readout import Readout
from branchfit.nn.terms import unit_centred
from branchfit.tasks.base import Classes
from branchfit.tasks.single_label import SingleLabel

SHARPNESS = 1.5
# Of the other classes' texts, by all the new classes together.
SHARE_TAKEN = 0.02
LEAST_SPREAD = 1e-6
# Of the texts' covariance, in units of its mean variance.
SHRINKAGE = 4


def add_classes(members: Sequence[Member], readouts: Sequence[Readout], task: Classes) -> list[Readout]:
    """Each of the `readouts`, grown. The members are the same, with any shift that the saved one has.

    `task` and the members' names include the new classes.
    """
    directions = [_name_directions(member, task) for member in members]
    judged = [
        _likeness_and_bar(member, member.held_out.documents, direction, task)
        for member, direction in zip(members, directions, strict=True)
        if member.held_out
    ]
    judged = judged or [_likeness_and_bar(members[0], members[0].train.documents, directions[0], task)]
    likeness, bar = map(torch.cat, zip(*judged, strict=True))
    scale = SHARPNESS / likeness.std(0, correction=0).clamp(min=LEAST_SPREAD)
    bias = -_seldom_exceeded(scale * likeness - bar[:, None], SHARE_TAKEN / len(scale))
    return [_grown(readout, scale * direction, bias) for readout, direction in zip(readouts, directions, strict=True)]


def _name_directions(member: Member, task: Classes) -> Tensor:
    """[width, new classes]: what sets each new name apart from those of the learned classes."""
    unit = functional.normalize(joined_means(member.states, member.names, member.readout))
    learned = member.readout.outputs
    directions = (unit[learned:] - unit[:learned].mean(0)).T
    if isinstance(task, SingleLabel):
        return directions
    # No other label's logit outbids a new one's, so the ways in which the others' texts differ are whitened away.
    means = joined_means(member.states, member.train.documents, member.readout)
    vectors = unit_centred(means, means.mean(0))
    covariance = vectors.T @ vectors
    covariance /= covariance.diagonal().mean().clamp(min=LEAST_SPREAD)
    whitened: Tensor = torch.linalg.solve(covariance + SHRINKAGE * torch.eye(len(covariance)), directions)
    return whitened


def _likeness_and_bar(
    member: Member, documents: Sequence[int], directions: Tensor, task: Classes
) -> tuple[Tensor, Tensor]:
    """For each document, its likeness to each new name, and the logit over which a new class is chosen for it."""
    readout = member.readout
    [outputs] = read_outputs(member.states, documents, [readout])
    likeness = unit_centred(outputs.means, readout.add_terms().centre.cpu()) @ directions
    if isinstance(task, SingleLabel):
        return likeness, (outputs.logits + task.weights[: readout.outputs].log()).amax(1)
    threshold = task.threshold if isinstance(task.threshold, float) else 0.5
    return likeness, torch.full([len(likeness)], threshold).logit()


def _seldom_exceeded(values: Tensor, chance: float) -> Tensor:
    """For each column, a prediction bound by Student's t, since the rows are often too few for such a quantile.

    Likenesses have a longer tail than that, so it is never under the rows' own quantile.
    """
    rows = max(len(values), 2)
    spread = values.std(0).nan_to_num(SHARPNESS).clamp(min=LEAST_SPREAD)
    reach = float(stdtrit(rows - 1, 1 - chance) * (1 + 1 / rows) ** 0.5)
    return torch.maximum(values.mean(0) + reach * spread, values.quantile(1 - chance, 0))


def _grown(readout: Readout, weight: Tensor, bias: Tensor) -> Readout:
    grown = readout.grown(readout.outputs + len(bias))
    new = slice(readout.outputs, None)
    terms = grown.add_terms()
    terms.mean_weight[:, new] = weight.to(terms.mean_weight)
    terms.bias[new] = bias.to(terms.bias)
    grown.calibration.view(2, -1)[0, new] = 1
    round_as_saved(grown)
    return grown
