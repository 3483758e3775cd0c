"""Linear models under a task's own loss, solved by L-BFGS.

    minimise  Σ loss(offset + X·W + b) + (‖W‖² + ‖b ÷ 0.3‖²) ÷ 2C

C is the inverse regularisation, as in scikit-learn. The offset is the best answer that ignores the text.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from branchfit.tasks.base import Task
from branchfit.tasks.calibration import Lbfgs

ITERATIONS = 40
HISTORY = 5
# The bias is a feature of this size, so it is penalised more than a weight: the offset already holds the class shares.
BIAS_FEATURE = 0.3


@dataclass(frozen=True)
class Likelihood:
    """Of some rows' targets, given what the parts add to the offset."""

    task: Task
    targets: Tensor
    offset: Tensor
    """[outputs], before the readout's scale and shift. For `fit_linear`, each row may have its own."""
    scale: Tensor | float
    shift: Tensor | float

    @classmethod
    def of(cls, task: Task, targets: Tensor, scale: Tensor | float = 1, shift: Tensor | float = 0) -> "Likelihood":
        # A class that these rows lack counts as half a row.
        constant = task.constant_logits(targets).nan_to_num(neginf=-0.7)
        return cls(task, targets, task.centred((constant - shift) / scale), scale, shift)

    def summed_loss(self, added: Tensor, smoothing: float = 0) -> Tensor:
        return self.summed_loss_of(self.logits(added), smoothing)

    def logits(self, added: Tensor) -> Tensor:
        return (self.offset + added) * self.scale + self.shift

    def summed_loss_of(self, logits: Tensor, smoothing: float = 0) -> Tensor:
        return self.task.loss(logits, self.targets, smoothing) * len(self.targets) * self.task.loss_weight

    @torch.enable_grad()
    def residuals(self) -> Tensor:
        """The constant answer's gradient for each row, [rows, outputs]."""
        added = torch.zeros(len(self.targets), len(self.offset), requires_grad=True)
        return torch.autograd.grad(self.summed_loss(added), added)[0]


def fit_linear(
    product: Callable[[Tensor], Tensor], n_features: int, likelihood: Likelihood, C: float, iterations: int
) -> tuple[Tensor, Tensor]:
    """W [features, outputs] and b. `product` multiplies X by a matrix."""

    def summed_loss(weights: Tensor) -> Tensor:
        # What all rows share is worked out once, since passes over [rows, outputs] cost a third of a large fit.
        shared = likelihood.logits(BIAS_FEATURE * weights[-1])
        return likelihood.summed_loss_of(product(weights[:-1] * likelihood.scale).add_(shared))

    solution = minimise(summed_loss, (n_features + 1, likelihood.offset.shape[-1]), C, iterations)
    return solution[:-1], BIAS_FEATURE * solution[-1]


@torch.enable_grad()
def minimise(
    summed_loss: Callable[[Tensor], Tensor], shape: tuple[int, int], C: float, iterations: int = ITERATIONS
) -> Tensor:
    """The weights of that shape with the least loss under a ridge penalty."""
    weights = torch.zeros(shape, requires_grad=True)
    optimiser = Lbfgs([weights], max_iter=iterations, history_size=HISTORY, line_search_fn="strong_wolfe")

    def evaluate() -> Tensor:
        weights.grad = None
        loss = summed_loss(weights) + weights.square().sum() / (2 * C)
        loss.backward()
        return loss

    optimiser.step(evaluate)
    return weights.detach()
