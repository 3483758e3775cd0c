"""The mean: a linear model on z, a text's mean state that is centred and made unit.

logits = W·z + b
"""

from typing import NamedTuple

from torch import Tensor

from branchfit.fitting.parts.linear import ITERATIONS, Likelihood, fit_linear
from branchfit.nn.heads.branching import FEW_CLASSES

INVERSE_REGULARISATION = 10


class Projection(NamedTuple):
    weight: Tensor
    bias: Tensor | float = 0

    def logits(self, vectors: Tensor) -> Tensor:
        return vectors @ self.weight + self.bias


def fit_mean(vectors: Tensor, likelihood: Likelihood, iterations: int = ITERATIONS) -> Projection:
    """From z of the likelihood's rows."""
    # To stand out among many classes a logit must be larger, so the penalty eases.
    C = INVERSE_REGULARISATION * max(1, len(likelihood.offset) / FEW_CLASSES) ** 1.5
    return Projection(*fit_linear(vectors.matmul, vectors.shape[1], likelihood, C, iterations))
