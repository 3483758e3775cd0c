"""Where a frozen encoder's states are kept while heads learn from them."""

import shutil
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Protocol

import numpy as np
import torch
from rich.filesize import decimal
from torch import Tensor

from branchfit.cache import make_writable_folder
from branchfit.console import Progress
from branchfit.core.context import Context
from branchfit.errors import BranchFitError
from branchfit.features.states import LiveStates, MemoryStates, States
from branchfit.nn.encoders.base import LayerKey, LayerSelection

# About a million tokens of the default encoders. More are paged to a file that has no name, and so outlives nothing.
MOST_BYTES_IN_MEMORY = 750_000_000


class StateStore(Protocol):
    def keep(
        self, live: LiveStates, fingerprint: str, selection: LayerSelection, context: Context, wanted: Sequence[int]
    ) -> States:
        """The states of the `wanted` documents of `live`, whose encoder has this fingerprint."""


class MemoryStore:
    def __init__(self, progress: Progress) -> None:
        self._progress = progress
        self._bytes_kept = 0

    @torch.no_grad()
    def keep(
        self, live: LiveStates, fingerprint: str, selection: LayerSelection, context: Context, wanted: Sequence[int]
    ) -> States:
        documents = list(dict.fromkeys(wanted))
        widths = [live.widths[layer] for layer in selection.layers]
        tokens = int(live.lengths[documents].sum())
        room = self._empty(tokens, sum(widths), context.compute.dtype, context.cache)
        layers: dict[int, dict[LayerKey, Tensor]] = {}
        with self._progress("Encoding", tokens) as advance:
            for positions, batch in live.batches(documents):
                packed = torch.cat(batch.select(selection), -1)[batch.mask]
                kept = room[: len(packed)].copy_(packed)
                room = room[len(packed) :]
                for position, states in zip(positions, kept.split(batch.mask.sum(1).tolist()), strict=True):
                    layers[documents[position]] = dict(zip(selection.keys, states.split(widths, -1), strict=True))
                advance(len(packed), "tokens")
        return MemoryStates(live.tokens, layers, live.widths, live.token_budget, live.device)

    def _empty(self, tokens: int, width: int, dtype: torch.dtype, cache: Path) -> Tensor:
        size = tokens * width * dtype.itemsize
        self._bytes_kept += size
        if self._bytes_kept <= MOST_BYTES_IN_MEMORY:
            return torch.empty(tokens, width, dtype=dtype)
        return _paged_bytes(size, cache).view(dtype).view(tokens, width)


def _paged_bytes(size: int, cache: Path) -> Tensor:
    make_writable_folder(cache, "cache")
    free = shutil.disk_usage(cache).free
    if size > free:
        raise BranchFitError(
            f"the texts' states need {decimal(size)}, and {cache} has {decimal(free)} free: "
            "set cache= to a larger disk, or give fewer rows"
        )
    with tempfile.TemporaryFile(dir=cache) as file:
        return torch.from_numpy(np.memmap(file, np.uint8, "w+", shape=size))
