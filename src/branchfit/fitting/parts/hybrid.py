"""Complete a hybrid head, once its attention is trained: solve for its linear terms, and weigh its parts.

The parts are attention, the mean state, n-grams, and the likeness of a text to each class's name. Each is fitted by
itself, and their weights are those that predict held-out rows best (stacking: Wolpert, 1992). A prior holds the weights
near values that suit most tasks, since 16 rows could otherwise choose any.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from scipy.optimize import minimize
from torch import Tensor
from torch.nn import functional

from branchfit.features.pooling import joined_means
from branchfit.features.states import States
from branchfit.fitting.examples import Examples
from branchfit.fitting.parts.linear import Likelihood, solve
from branchfit.fitting.parts.ngrams import count_ngrams, fit_ngrams
from branchfit.nn.heads.branching import FEW_CLASSES
from branchfit.nn.heads.hybrid import HybridSpec
from branchfit.nn.readout import Readout
from branchfit.nn.terms import unit_centred
from branchfit.tasks.base import Task

PARTS = ("attention", "mean", "ngrams", "names")
_USUAL_WEIGHTS, _PRIOR_PRECISION = (0.2, 0.55, 0.55, 0.5), 6
_MEAN_STRENGTH, _NEGLIGIBLE = 10, 1e-4


class Member(NamedTuple):
    """A readout of one head: the one that is saved, or one that leaves a fold out."""

    readout: Readout
    states: States
    train: Examples
    held_out: Examples | None
    names: Sequence[int]
    """The document of each class's name, or none."""


class Parts:
    """One member's, fitted to its training rows."""

    def __init__(self, member: Member, task: Task) -> None:
        readout, states, (documents, targets) = member[:3]
        assert readout.terms is not None and isinstance(readout.head_spec, HybridSpec)
        self._member, self._terms = member, readout.terms
        self.likelihood = Likelihood.of(readout, task, targets)
        means = joined_means(states, documents, readout)
        self._centre = means.mean(0)
        # Where the texts are all alike, their unit vectors would be rounding errors.
        varied = (means - self._centre).norm() > _NEGLIGIBLE * means.norm()
        features = unit_centred(means, self._centre) * varied
        # To stand out among many classes a logit must be larger, so the penalty eases.
        strength = _MEAN_STRENGTH * max(1, readout.outputs / FEW_CLASSES) ** 1.5
        self._mean = solve(features.matmul, features.shape[1], self.likelihood, strength)
        counts = count_ngrams([states.tokens[index] for index in documents])
        self._ngrams = fit_ngrams(counts, self.likelihood, int(readout.head_spec.ngrams))
        self._names, skill = torch.zeros_like(self._mean[0]), 0.0
        if member.names:
            self._names = name_weights(joined_means(states, member.names, readout), features)
            skill = name_skill(features @ self._names, task.memberships(targets)[:, : len(member.names)] > 0)
        self.usual_weights = torch.tensor(_USUAL_WEIGHTS) * torch.tensor([1, 1, bool(len(self._ngrams.keys)), skill])

    @torch.no_grad()
    def added(self, documents: Sequence[int]) -> Tensor:
        """What each part adds to the constant answer: [documents, outputs, parts]."""
        readout, states = self._member[:2]
        attention = torch.zeros(len(documents), readout.outputs)
        for positions, batch in states.batches(documents):
            attention[positions] = readout.head.classify(batch.pool(readout).vector[:, : -readout.outputs]).cpu()
        features = unit_centred(joined_means(states, documents, readout), self._centre)
        parts = (
            attention - self.likelihood.offset,
            features @ self._mean[0] + self._mean[1],
            self._ngrams.logits(count_ngrams([states.tokens[index] for index in documents])),
            features @ self._names,
        )
        return torch.stack(parts, -1)

    def install(self, weights: Tensor) -> None:
        """Write the weighted parts into the readout. N-grams that get no weight are not kept."""
        attention, mean, ngrams, names = weights
        kept = slice(None if ngrams else 0)
        terms = {
            "attention_weight": attention,
            "centre": self._centre,
            "mean_weight": mean * self._mean[0] + names * self._names,
            "keys": self._ngrams.keys[kept],
            "idf": self._ngrams.idf[kept],
            "ngram_weight": ngrams * self._ngrams.weight[kept],
            "bias": (1 - attention) * self.likelihood.offset + mean * self._mean[1] + ngrams * self._ngrams.bias,
        }
        self._terms.load_state_dict(terms)


def complete(members: Sequence[Member], task: Task) -> Tensor:
    """The first member is the one that is saved. Gives its weights, in the order of `PARTS`."""
    parts = [Parts(member, task) for member in members]
    held = [(own, member.held_out) for own, member in zip(parts, members, strict=True) if member.held_out]
    weights = [own.usual_weights for own in parts]
    if held:
        added = torch.cat([own.added(rows.documents) for own, rows in held])
        # Each fold's own constant answer would lean away from the rows that it left out.
        likelihood = replace(parts[0].likelihood, targets=torch.cat([rows.targets for _, rows in held]))
        weights = [_likeliest_weights(added, likelihood, weights[0])] * len(parts)
    for own, chosen in zip(parts, weights, strict=True):
        own.install(chosen)
    return weights[0]


def name_weights(names: Tensor, features: Tensor) -> Tensor:
    """[width, classes], from the names' mean states. Its logits for these features have a spread of 1."""
    unit = functional.normalize(names)
    weights = (unit - unit.mean(0)).T
    spread = (features @ weights).square().mean().sqrt()
    return weights / spread if spread > _NEGLIGIBLE else torch.zeros_like(weights)


def name_skill(logits: Tensor, truth: Tensor) -> float:
    """How much better than chance the likeliest class is, from 0 to 1. No label went into these logits."""
    right, chance = truth.gather(1, logits.argmax(1, keepdim=True)).float().mean(), truth.float().mean()
    return float(((right - chance) / (1 - chance).clamp(min=1e-6)).clamp(min=0))


@torch.enable_grad()
def _likeliest_weights(added: Tensor, likelihood: Likelihood, usual: Tensor) -> Tensor:
    # As in Platt (1999): n rows that are all right show an error rate of about 1 in n + 2, not of none.
    smoothing = 2 / (len(added) + 2)

    def loss_and_gradient(values: np.ndarray) -> tuple[float, np.ndarray]:
        weights = torch.tensor(values, requires_grad=True)
        loss = (
            likelihood.summed_loss(added.double() @ weights, smoothing)
            + _PRIOR_PRECISION / 2 * (weights - usual).square().sum()
        )
        return loss.item(), torch.autograd.grad(loss, weights)[0].numpy()

    best = minimize(loss_and_gradient, usual.double().numpy(), jac=True, bounds=[(0, None)] * len(usual))
    return torch.tensor(best.x).float()
