"""An embedding model's own way to a text's vector: its pooling, and the steps f that follow it.

    v = f(pool(h))        h′ⱼ = f(hⱼ) − mean f(h) + v

The last layer's states are moved so that their mean is v. All that takes the mean of the states then gets the model's
own vector, and attention still sees how the tokens differ. A long text's is about the mean of its windows' vectors.
"""

from collections.abc import Callable
from typing import Annotated, Literal

import torch
from pydantic import Field, NonNegativeInt, PositiveInt
from torch import Tensor, nn
from torch.nn import functional

from branchfit.nn.autocast import no_autocast
from branchfit.nn.heads.base import mean_state
from branchfit.spec import Spec

Mode = Literal["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]
"""As sentence-transformers names them."""

_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "Tanh": torch.tanh,
    "ReLU": functional.relu,
    "GELU": functional.gelu,
    "SiLU": functional.silu,
}


class DenseSpec(Spec):
    kind: Literal["dense"] = "dense"
    inputs: PositiveInt
    outputs: PositiveInt
    bias: bool
    activation: Literal["Identity", "Tanh", "ReLU", "GELU", "SiLU"]
    residual: bool


class NormalizeSpec(Spec):
    kind: Literal["normalize"] = "normalize"


class PoolingSpec(Spec):
    modes: tuple[Mode, ...] = Field(min_length=1)
    """Their vectors stand side by side."""
    skipped: NonNegativeInt = 0
    """The tokens of a prompt that is left out of the pooling."""
    steps: tuple[Annotated[DenseSpec | NormalizeSpec, Field(discriminator="kind")], ...] = ()

    @property
    def is_plain_mean(self) -> bool:
        """Up to the vector's length."""
        return self.modes == ("mean",) and not self.skipped and all(step.kind == "normalize" for step in self.steps)

    def width(self, hidden: int) -> int:
        widths = [step.outputs for step in self.steps if isinstance(step, DenseSpec)]
        return widths[-1] if widths else hidden * len(self.modes)


class Dense(nn.Module):
    """Its weights are left unset, and never train."""

    def __init__(self, spec: DenseSpec) -> None:
        super().__init__()
        self._spec = spec
        self.weight = nn.Buffer(torch.empty(spec.outputs, spec.inputs))
        self.bias = nn.Buffer(torch.empty(spec.outputs)) if spec.bias else None
        is_projected = spec.residual and spec.inputs != spec.outputs
        self.projection = nn.Buffer(torch.empty(spec.outputs, spec.inputs)) if is_projected else None

    def forward(self, values: Tensor) -> Tensor:
        outputs = functional.linear(values, self.weight, self.bias)
        if self._spec.activation != "Identity":
            outputs = _ACTIVATIONS[self._spec.activation](outputs)
        if self._spec.residual:
            outputs = outputs + (values if self.projection is None else functional.linear(values, self.projection))
        return outputs


class Normalize(nn.Module):
    def forward(self, values: Tensor) -> Tensor:
        return functional.normalize(values, dim=-1)


class Pooling(nn.Module):
    def __init__(self, spec: PoolingSpec) -> None:
        super().__init__()
        self._spec = spec
        self.steps = nn.Sequential(
            *(Dense(step) if isinstance(step, DenseSpec) else Normalize() for step in spec.steps)
        )

    def forward(self, states: Tensor, mask: Tensor) -> Tensor:
        """h′, from the states [batch, tokens, width] of rows that are each one window."""
        with no_autocast(states.device):
            states = states.float()
            vector: Tensor = self.steps(torch.cat([self._pooled(mode, states, mask) for mode in self._spec.modes], -1))
            by_token: Tensor = self.steps(torch.cat([states] * len(self._spec.modes), -1))
            return by_token + (vector - mean_state(by_token, mask)[:, None])

    def _pooled(self, mode: Mode, states: Tensor, mask: Tensor) -> Tensor:
        """[batch, 1, width]"""
        weights = self._weights(mode, mask)
        if mode == "max":
            return states.masked_fill(weights[..., None] == 0, -torch.inf).amax(1, keepdim=True)
        return weights[:, None] @ states

    def _weights(self, mode: Mode, mask: Tensor) -> Tensor:
        """[batch, tokens]. For `max`, those of the mean."""
        positions = torch.arange(mask.shape[1], device=mask.device)
        last = mask.sum(1, keepdim=True) - 1
        first = last.clamp(max=self._spec.skipped)
        if mode in ("cls", "lasttoken"):
            return (positions == (first if mode == "cls" else last)).float()
        weights = (mask & (positions >= first)).float()
        if mode == "weightedmean":
            weights = weights * (positions + 1)
        total = weights.sum(1, keepdim=True)
        return weights / (total.sqrt() if mode == "mean_sqrt_len_tokens" else total)
