"""A frozen encoder's states, from the cache on disk."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import torch
from torch import Tensor

from branchfit.features.compute import Compute
from branchfit.features.state_cache import StateCache, document_key
from branchfit.features.states import STORED_PADDING, LiveStates, StateBatch, States
from branchfit.files import digest
from branchfit.nn.encoders.base import LayerKey, LayerSelection

_SHARD_BYTES = 1 << 26


class CachedStates(States):
    def __init__(
        self, live: LiveStates, fingerprint: str, selection: LayerSelection, compute: Compute, cache: Path
    ) -> None:
        """For the documents of `live`, whose encoder has this fingerprint. It is not kept."""
        super().__init__(live.tokens, live.widths, live.device, live.token_budget, STORED_PADDING)
        self._selection, self._selected_widths = selection, [live.widths[layer] for layer in selection.layers]
        adapted = [selection.adapter.digest()] if selection.adapter else []
        self.folder = cache / "states" / digest(fingerprint, selection[:2], compute.precision, *adapted)[:32]
        self._cache = StateCache(self.folder, sum(self._selected_widths), compute.dtype)
        self._keys = [document_key(self.tokens[index]) for index in range(len(self.tokens))]
        self._unwritten: dict[bytes, Tensor] = {}

    def forward(self, documents: Sequence[int]) -> StateBatch:
        states = self._cache.read([self._keys[index] for index in documents])
        return StateBatch(self._by_layer(states), *self._padded(documents))

    def packed(self, documents: Sequence[int]) -> Mapping[LayerKey, Tensor]:
        return self._by_layer(self._cache.read([self._keys[index] for index in documents], packed=True))

    def _by_layer(self, states: Tensor) -> dict[LayerKey, Tensor]:
        return dict(zip(self._selection.keys, states.to(self.device).split(self._selected_widths, -1), strict=True))

    def missing(self, documents: Iterable[int]) -> list[int]:
        """One of these documents for each text that the cache lacks."""
        by_key = {self._keys[index]: index for index in documents}
        lacking = self._cache.lacking(by_key)
        return [index for key, index in by_key.items() if key in lacking]

    def bytes_for(self, documents: list[int]) -> int:
        return int(self.lengths[documents].sum()) * self._cache.token_bytes

    @torch.no_grad()
    def encode(self, live: LiveStates, documents: list[int]) -> None:
        """One micro-batch. It can be read once `flush` and `missing` have been called."""
        states = torch.cat(live(documents).select(self._selection), -1).cpu()
        self._unwritten |= {self._keys[i]: row[: self.lengths[i]] for i, row in zip(documents, states, strict=True)}
        if sum(own.nbytes for own in self._unwritten.values()) >= _SHARD_BYTES:
            self.flush()

    def flush(self) -> None:
        if self._unwritten:
            self._cache.add(self._unwritten)
            self._unwritten = {}
