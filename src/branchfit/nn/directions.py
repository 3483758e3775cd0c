"""The order in which a backward model reads a document: the opening marker, then the rest from last to first."""

from typing import TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

Positions = TypeVar("Positions", Tensor, NDArray[np.int64])


def backward_positions(positions: Positions, lengths: Positions | int, marker: bool = True) -> Positions:
    """What is read at each of these steps. It is its own inverse. Without `marker`, the first token moves too."""
    return (lengths - positions - int(not marker)) % lengths  # type: ignore[return-value]


def flipped(values: Tensor, mask: Tensor, marker: bool = True) -> Tensor:
    """Each document of [batch, tokens, ...] in that order. The padding stays where it is."""
    positions = torch.arange(mask.shape[1], device=mask.device)[None]
    order = torch.where(mask, backward_positions(positions, mask.sum(1, keepdim=True), marker), positions)
    return values[torch.arange(mask.shape[0], device=mask.device)[:, None], order]
