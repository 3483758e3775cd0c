"""Linear models under a task's own loss, solved by L-BFGS."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.optim import LBFGS

from branchfit.nn.readout import Readout
from branchfit.tasks.base import Task

_ITERATIONS, _HISTORY = 40, 5
# The bias is a feature of this size, so it is penalised more than a weight: the offset already holds the class shares.
_BIAS_FEATURE = 0.3


@dataclass(frozen=True)
class Likelihood:
    """Of some rows' targets, given what the parts of a head add to its best constant answer."""

    task: Task
    targets: Tensor
    offset: Tensor
    """That answer [outputs], before the readout's scale and shift."""
    affine: Tensor
    """Those two, [2, outputs]."""

    @classmethod
    def of(cls, readout: Readout, task: Task, targets: Tensor) -> "Likelihood":
        return cls.plain(task, targets, readout.calibration.view(2, -1).cpu().clone())

    @classmethod
    def plain(cls, task: Task, targets: Tensor, affine: Tensor | None = None) -> "Likelihood":
        scale, shift = affine = torch.tensor([[1.0], [0.0]]) if affine is None else affine
        # A class that these rows lack counts as half a row.
        constant = task.constant_logits(targets).nan_to_num(neginf=-0.7)
        return cls(task, targets, task.centred((constant - shift) / scale), affine)

    def summed_loss(self, added: Tensor, smoothing: float = 0) -> Tensor:
        logits = (self.offset + added) * self.affine[0] + self.affine[1]
        return self.task.loss(logits, self.targets, smoothing) * len(self.targets) * self.task.loss_weight

    @torch.enable_grad()
    def residuals(self) -> Tensor:
        """The constant answer's gradient for each row, [rows, outputs]."""
        added = torch.zeros(len(self.targets), len(self.offset), requires_grad=True)
        return torch.autograd.grad(self.summed_loss(added), added)[0]


def solve(
    product: Callable[[Tensor], Tensor], features: int, likelihood: Likelihood, strength: float
) -> tuple[Tensor, Tensor]:
    """Weights [features, outputs] and a bias. `product` multiplies the rows' features by weights."""
    weights = minimise(
        lambda own: likelihood.summed_loss(product(own[:-1]) + _BIAS_FEATURE * own[-1]),
        (features + 1, len(likelihood.offset)),
        strength,
    )
    return weights[:-1], _BIAS_FEATURE * weights[-1]


@torch.enable_grad()
def minimise(summed_loss: Callable[[Tensor], Tensor], shape: tuple[int, int], strength: float) -> Tensor:
    """Under a ridge penalty. `strength` is scikit-learn's C: the larger, the weaker the penalty."""
    weights = torch.zeros(shape, requires_grad=True)
    optimiser = LBFGS([weights], max_iter=_ITERATIONS, history_size=_HISTORY, line_search_fn="strong_wolfe")

    def evaluate() -> Tensor:
        optimiser.zero_grad()
        loss = summed_loss(weights) + weights.square().sum() / (2 * strength)
        loss.backward()
        return loss

    optimiser.step(evaluate)
    return weights.detach()
