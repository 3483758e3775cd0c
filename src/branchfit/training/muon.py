"""AdamW, with Muon (Jordan et al., 2024) for the groups marked `orthogonal`.

Muon steps along the momentum with all of its singular values set near 1. The step is scaled to
AdamW's usual size (Liu et al., 2025), so that the two share a rate and a weight decay.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

_MOMENTUM = 0.95
_QUINTIC = (3.4445, -4.775, 2.0315)


class MuonAdamW(torch.optim.AdamW):
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        for group in self.param_groups:
            if group["orthogonal"]:
                for matrix in group["params"]:
                    self._step_orthogonally(matrix, group["lr"], group["weight_decay"])
        super().step()
        return loss

    @torch.no_grad()
    def _step_orthogonally(self, matrix: Tensor, rate: float, weight_decay: float) -> None:
        # With its gradient taken away, AdamW passes the matrix over.
        gradient, matrix.grad = matrix.grad, None
        if gradient is None:
            return
        state = self.state[matrix]
        if not state:
            # AdamW expects a step count in any state that it loads.
            state.update(momentum=torch.zeros_like(matrix), step=torch.zeros(()))
        momentum = state["momentum"].lerp_(gradient, 1 - _MOMENTUM)
        direction = orthogonalised(gradient.lerp(momentum, _MOMENTUM))
        matrix.mul_(1 - rate * weight_decay).sub_(direction, alpha=0.2 * rate * max(matrix.shape) ** 0.5)


def orthogonalised(matrix: Tensor) -> Tensor:
    """Five Newton–Schulz steps. They run on the small Gram matrix, since an LSTM's matrices are tall."""
    if matrix.shape[0] < matrix.shape[1]:
        return orthogonalised(matrix.T).T
    matrix = matrix / matrix.norm().clamp(min=1e-12)
    gram = matrix.T @ matrix
    linear, cubic, quintic = _QUINTIC
    product = None
    for remaining in reversed(range(5)):
        factor = torch.addmm(gram, gram, gram, beta=cubic, alpha=quintic)
        factor.diagonal().add_(linear)
        product = factor if product is None else product @ factor
        if remaining:
            gram = factor @ gram @ factor
    assert product is not None
    return matrix @ product
