"""Parts, weighed and summed.

    logits = offset + Σ weight(part) · logits(part)

Each part is fitted by itself. The weights are those that predict held-out rows best (stacking: Wolpert, 1992), under a
normal prior around values that suit most tasks, since 16 rows could otherwise choose any.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from scipy.optimize import minimize
from torch import Tensor

from branchfit.fitting.parts.linear import Likelihood
from branchfit.fitting.parts.mean import Projection
from branchfit.fitting.parts.ngrams import Ngrams
from branchfit.nn.terms import LinearTerms, unit_centred
from branchfit.text.tokenizer import Ids

PRIOR_WEIGHTS = {"attention": 0.2, "mean": 0.55, "ngrams": 0.55, "names": 0.5, "centroids": 0.15, "evenness": 0.5}
PRIOR_PRECISION = 6
Part = Projection | Ngrams


class Embedded(NamedTuple):
    """What the parts read of some texts."""

    means: Tensor
    tokens: Sequence[Ids]

    def at(self, rows: Sequence[int]) -> "Embedded":
        return Embedded(self.means[list(rows)], [self.tokens[row] for row in rows])


class Ensemble(NamedTuple):
    centre: Tensor
    """Of the mean states."""
    offset: Tensor
    parts: Mapping[str, Part]
    weights: Mapping[str, float]
    """Of each part and of any attention, which is not among them since the readout holds it."""

    def part_logits(self, texts: Embedded) -> dict[str, Tensor]:
        """What each part adds to the offset [texts, outputs], before it is weighed."""
        vectors = unit_centred(texts.means, self.centre)
        return {
            name: part.logits(texts.tokens) if isinstance(part, Ngrams) else part.logits(vectors)
            for name, part in self.parts.items()
        }

    def logits(self, texts: Embedded) -> Tensor:
        """Without any attention."""
        weighted = (self.weights[name] * logits for name, logits in self.part_logits(texts).items())
        return sum(weighted, self.offset.repeat(len(texts.tokens), 1))

    def install(self, terms: LinearTerms) -> None:
        """Replace a readout's terms, so that it gives these logits and splits them over tokens."""
        attention = self.weights.get("attention", 0.0)
        state = LinearTerms(len(self.centre), len(self.offset)).state_dict()
        # The attention's own logits include the offset.
        state.update(attention_weight=torch.tensor(attention), centre=self.centre, bias=(1 - attention) * self.offset)
        for name, part in self.parts.items():
            weight = self.weights[name]
            state["bias"] += weight * part.bias
            if isinstance(part, Projection):
                state["mean_weight"] += weight * part.weight
            elif weight:
                state.update(keys=part.vocabulary.keys, idf=part.vocabulary.idf, ngram_weight=weight * part.weight)
        terms.load_state_dict(state)


@torch.enable_grad()
def stacked_weights(
    held_out: Tensor, likelihood: Likelihood, prior: Mapping[str, float], ceilings: Mapping[str, float]
) -> dict[str, float]:
    """`held_out` [rows, outputs, parts] has each part's logits for the likelihood's rows, in the order of `prior`."""
    # As in Platt (1999): n rows that are all right show an error rate of about 1 in n + 2, not of none.
    smoothing = 2 / (len(held_out) + 2)
    prior_mean = torch.tensor(list(prior.values()))

    def loss_and_gradient(values: np.ndarray) -> tuple[float, np.ndarray]:
        weights = torch.tensor(values, requires_grad=True)
        penalty = PRIOR_PRECISION / 2 * (weights - prior_mean).square().sum()
        loss = likelihood.summed_loss(held_out.double() @ weights, smoothing) + penalty
        return loss.item(), torch.autograd.grad(loss, weights)[0].numpy()

    bounds = [(0, ceilings.get(name)) for name in prior]
    best = minimize(loss_and_gradient, prior_mean.double().numpy(), jac=True, bounds=bounds)
    return dict(zip(prior, best.x.tolist(), strict=True))
