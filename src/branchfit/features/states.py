"""Where token states come from. A source holds some documents, and gives the states of any of them by position."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from branchfit.data.batches import TOKEN_BUDGET, padded
from branchfit.data.corpus import Corpus
from branchfit.features.compute import Compute
from branchfit.nn.encoders.base import Encoder, LayerKey, LayerSelection
from branchfit.nn.heads.base import Attribution, Pooled
from branchfit.nn.readout import Readout
from branchfit.runtime.batches import MOST_PADDING, micro_batches
from branchfit.text.tokenizer import Ids

Tokens = Corpus | Sequence[Ids]
"""Each document's ids."""
STORED_PADDING = 400
"""One value for the cache and for memory, since a head's dropout masks are drawn by micro-batch."""


class StateBatch(NamedTuple):
    layers: Mapping[LayerKey, Tensor]
    """Each [batch, tokens, width]."""
    ids: Tensor
    mask: Tensor

    def select(self, selection: LayerSelection) -> list[Tensor]:
        return [self.layers[key] for key in selection.keys]

    def pool(self, readout: Readout) -> Pooled:
        return readout.pool(self.select(readout.selection), self.mask, self.ids)

    def attribute(self, readout: Readout, pooled: Pooled) -> Attribution | None:
        return readout.attribute(pooled, self.select(readout.selection), self.mask, self.ids)

    def unpadded(self) -> list[dict[LayerKey, Tensor]]:
        """Each document's layers, as views [tokens, width]."""
        lengths = self.mask.sum(1).tolist()
        return [{key: layer[row, :size] for key, layer in self.layers.items()} for row, size in enumerate(lengths)]


class States(nn.Module, ABC):
    rate_scale = 1.0
    """Multiplies a schedule's rates for the weights that give the states."""

    def __init__(
        self, tokens: Tokens, widths: Sequence[int], device: torch.device, token_budget: int, most_padding: int
    ) -> None:
        """`widths` are those of all the encoder's layers. The last two are as in `micro_batches`."""
        super().__init__()
        self.tokens, self.widths, self.device = tokens, widths, device
        self.lengths = tokens.lengths if isinstance(tokens, Corpus) else np.array([len(ids) for ids in tokens], int)
        self.token_budget, self._most_padding = token_budget, most_padding

    def micro_batches(self, documents: Sequence[int]) -> list[list[int]]:
        """Positions in `documents`, grouped into what is fetched together."""
        return micro_batches(self.lengths[list(documents)].tolist(), self.token_budget, self._most_padding)

    def batches(self, documents: Sequence[int], part: slice = slice(None)) -> Iterator[tuple[list[int], StateBatch]]:
        """Each micro-batch, or each in `part`, with its positions in `documents`."""
        for positions in self.micro_batches(documents)[part]:
            yield positions, self([documents[at] for at in positions])

    @abstractmethod
    def forward(self, documents: Sequence[int]) -> StateBatch: ...

    def packed(self, documents: Sequence[int]) -> Mapping[LayerKey, Tensor]:
        """Each layer [tokens, width], with the documents laid end to end."""
        batch = self(documents)
        return {key: layer[batch.mask] for key, layer in batch.layers.items()}

    def layer_groups(self) -> list[list[nn.Parameter]]:
        return []

    def _padded(self, documents: Sequence[int]) -> tuple[Tensor, Tensor]:
        return padded([self.tokens[index] for index in documents], self.device)


class LiveStates(States):
    """The encoder runs at every call, once for all the selections that have one adapter."""

    def __init__(
        self,
        tokens: Tokens,
        encoder: Encoder,
        selections: Collection[LayerSelection],
        compute: Compute,
        token_budget: int = TOKEN_BUDGET,
        most_padding: int = MOST_PADDING,
        grad_tokens: int | None = None,
    ) -> None:
        super().__init__(tokens, encoder.widths, compute.device, token_budget, most_padding)
        self.encoder, self.rate_scale = encoder, encoder.rate_scale
        self._compute, self._grad_tokens = compute, grad_tokens
        keys = {key for selection in selections for key in selection.keys}
        self._passes = [
            LayerSelection(tuple(sorted(key.layer for key in keys if key[1:] == way)), *way)
            for way in {key[1:] for key in keys}
        ]

    def forward(self, documents: Sequence[int]) -> StateBatch:
        ids, mask = self._padded(documents)
        layers: dict[LayerKey, Tensor] = {}
        for selection in self._passes:
            with self._compute.autocast():
                outputs = self.encoder(ids, mask, selection, self._grad_tokens)
            # Rounded as the cache rounds them, so that a run's scores are those of its saved model.
            layers.update(zip(selection.keys, (output.to(self._compute.dtype) for output in outputs), strict=True))
        return StateBatch(layers, ids, mask)

    def layer_groups(self) -> list[list[nn.Parameter]]:
        return self.encoder.groups_run(max(self._passes, key=lambda selection: selection.layers[-1]))


class MemoryStates(States):
    """Never changed once made, so threads can share it."""

    def __init__(
        self,
        tokens: Tokens,
        layers: Mapping[int, Mapping[LayerKey, Tensor]],
        widths: Sequence[int],
        token_budget: int = TOKEN_BUDGET,
        device: torch.device | None = None,
    ) -> None:
        """`layers` holds states [tokens, width] by document. They are given on `device`, or else where they lie."""
        first = next(iter(layers.values()))
        super().__init__(tokens, widths, device or next(iter(first.values())).device, token_budget, STORED_PADDING)
        self._layers = layers
        self._keys = list(first)

    def forward(self, documents: Sequence[int]) -> StateBatch:
        layers = {key: pad_sequence(self._states(documents, key), True).to(self.device) for key in self._keys}
        return StateBatch(layers, *self._padded(documents))

    def packed(self, documents: Sequence[int]) -> Mapping[LayerKey, Tensor]:
        return {key: torch.cat(self._states(documents, key)).to(self.device) for key in self._keys}

    def _states(self, documents: Sequence[int], key: LayerKey) -> list[Tensor]:
        return [self._layers[document][key] for document in documents]
