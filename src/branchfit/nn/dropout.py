"""The dropouts of the AWD-LSTM (Merity et al., 2017)."""

from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor

from branchfit.nn.randomness import current_generator
from branchfit.spec import Spec

Rate = Annotated[float, Field(ge=0, lt=1)]
_HIGHEST_RATE = 0.95


class Dropouts(Spec):
    embedding: Rate = 0
    """Whole rows of the vocabulary."""
    input: Rate = 0
    """Embeddings, with one mask for all time steps."""
    weight: Rate = 0
    """The hidden-to-hidden matrices."""
    hidden: Rate = 0
    """Between layers, with one mask for all time steps."""
    output: Rate = 0
    """The last layer of a language model, with one mask for all time steps."""

    def scaled(self, multiplier: float) -> "Dropouts":
        return Dropouts(**{name: scale_rate(rate, multiplier) for name, rate in self})


def scale_rate(rate: float, multiplier: float) -> float:
    return min(rate * multiplier, _HIGHEST_RATE)


def keep_mask(shape: tuple[int, ...], rate: float, device: torch.device) -> Tensor | None:
    """Zeros at `rate`, and elsewhere the factor that keeps the mean. None stands for no dropout."""
    if rate == 0:
        return None
    return torch.rand(shape, device=device, generator=current_generator()).ge_(rate).div_(1 - rate)


def masked(values: Tensor, mask: Tensor | None) -> Tensor:
    return values if mask is None else values * mask.to(values.dtype)


def locked_mask(states: Tensor, rate: float, training: bool) -> Tensor | None:
    """Drops the same features of [batch, tokens, width] at every token."""
    batch, _, width = states.shape
    return keep_mask((batch, 1, width), rate if training else 0, states.device)


def locked_dropout(states: Tensor, rate: float, training: bool) -> Tensor:
    return masked(states, locked_mask(states, rate, training))
