"""The encoder contract: ids and a mask become whole-document states."""

from abc import ABC, abstractmethod
from typing import NamedTuple

import torch
from torch import Tensor, nn

from branchfit.nn.dropout import Dropouts
from branchfit.nn.lstm import LstmStack
from branchfit.spec import Spec


class Reading(NamedTuple):
    """What to take from an encoder. Layers count from 0, and those above the highest are not run."""

    layers: tuple[int, ...]
    cells: bool = False


class Encoder(nn.Module, ABC):
    spec: Spec
    dropouts = Dropouts()
    rate_scale = 1.0
    """Multiplies a schedule's rates for this encoder's weights."""
    frozen = False
    """Whether the weights are fixed for good, so that faster forms of them may be kept."""

    @property
    @abstractmethod
    def widths(self) -> list[int]:
        """The width of each layer's states."""

    @abstractmethod
    def layer_groups(self) -> list[list[nn.Parameter]]:
        """The embedding's parameters, then the layers' from the lowest up."""

    def groups_run(self, reading: Reading) -> list[list[nn.Parameter]]:
        """The layer groups, without what lies above the highest layer read."""
        return self.layer_groups()[: max(reading.layers) + 2]

    @abstractmethod
    def forward(self, ids: Tensor, mask: Tensor, reading: Reading, grad_tokens: int | None = None) -> list[Tensor]:
        """States [batch, tokens, width] for each layer read. Gradients reach about `grad_tokens` a document."""

    def lstm_inputs(self) -> list[tuple[LstmStack, Tensor | None]]:
        """Each stack of LSTMs, with the embedding whose rows it reads, or None if it reads other LSTMs."""
        return []

    def set_dropouts(self, dropouts: Dropouts) -> None:
        self.dropouts = dropouts

    @property
    def active_dropouts(self) -> Dropouts:
        return self.dropouts if self.training else Encoder.dropouts


def side_by_side(readers: list[list[Tensor]]) -> list[Tensor]:
    """Join several readers' states token by token, layer by layer."""
    return [torch.cat(sides, -1) if sides[1:] else sides[0] for sides in zip(*readers, strict=True)]
