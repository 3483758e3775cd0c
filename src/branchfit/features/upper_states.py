"""The states of parts of texts, with gradients for an adapter."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray

from branchfit.features.compute import Compute
from branchfit.features.states import StateBatch, States
from branchfit.nn.autocast import no_autocast
from branchfit.nn.encoders.base import LayerSelection
from branchfit.nn.encoders.hub import HubEncoder

# Tokens in one call, with their padding, which is then packed away.
TOKEN_BUDGET = 4096


class UpperStates(States):
    """Only the adapter's layers run, on states that the lower layers gave the whole texts."""

    def __init__(
        self,
        lower: States,
        excerpts: Sequence[tuple[int, NDArray[np.int64]]],
        encoder: HubEncoder,
        selection: LayerSelection,
        compute: Compute,
    ) -> None:
        """An excerpt is a document of `lower`, with the positions that are read."""
        tokens = [lower.tokens[document][positions] for document, positions in excerpts]
        super().__init__(tokens, encoder.widths, compute.device, TOKEN_BUDGET, TOKEN_BUDGET)
        self._lower = lower
        self._excerpts = excerpts
        self._encoder = encoder
        self._selection = selection
        self._compute = compute

    def forward(self, documents: Sequence[int]) -> StateBatch:
        ids, mask = self._padded(documents)
        kept = []
        # int8's states are stored in fp16, which a step that runs in bf16 refuses to join.
        with no_autocast(self.device):
            for document, positions in (self._excerpts[index] for index in documents):
                [states] = self._lower.packed([document]).values()
                kept.append(states[positions].float())
        with self._compute.autocast():
            layers = self._encoder.read_upper_layers(torch.cat(kept), mask, self._selection)
        return StateBatch(dict(zip(self._selection.keys, layers, strict=True)), ids, mask)
