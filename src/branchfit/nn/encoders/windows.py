"""Overlapping windows, for a model that reads a limited number of tokens at once.

Every window repeats its document's opening and closing markers around a segment of the text. The overlap
is only context: each token takes its state from exactly one window.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from math import ceil
from typing import NamedTuple

import torch
from torch import Tensor

# Of a window's length.
_OVERLAP = 1 / 8
# Of a batch's budget. More padding than this costs more than another call to the model.
_PADDING_SHARE = 1 / 32


class Window(NamedTuple):
    """Positions count from the document's first marker."""

    row: int
    document_length: int
    start: int
    size: int
    """The text's tokens, without the markers."""
    keep_from: int
    keep_to: int


class Layout(NamedTuple):
    """Windows as a batch. Each tensor is [windows, slots]."""

    rows: Tensor
    positions: Tensor
    real: Tensor
    kept: Tensor


@dataclass(frozen=True)
class Windowing:
    length: int
    opening: int
    closing: int
    causal: bool

    @property
    def room(self) -> int:
        """How much text fits in a window."""
        return self.length - self.opening - self.closing

    @property
    def overlap(self) -> int:
        return int(self.room * _OVERLAP)

    def cut(self, row: int, length: int) -> list[Window]:
        text, overlap = length - self.opening - self.closing, self.overlap
        count = max(1, ceil((text - overlap) / (self.room - overlap)))
        # Equal windows cost the least attention. A causal model's must not depend on how the text goes on.
        stride = self.room - overlap if self.causal else ceil((text - overlap) / count)
        starts = [self.opening + index * stride for index in range(count)]
        context = overlap if self.causal else overlap // 2
        bounds = pairwise([0, *(start + context for start in starts[1:]), length])
        return [
            Window(row, length, start, min(stride + overlap, length - self.closing - start), *kept)
            for start, kept in zip(starts, bounds, strict=True)
        ]

    def batches(
        self, windows: list[Window], budget: int, device: torch.device, packed: bool = False
    ) -> Iterator[Layout]:
        """Windows of nearly one length go together, about `budget` tokens at a time. Padding is free if `packed`."""
        markers = self.opening + self.closing
        batch: list[Window] = []
        padding = 0
        for window in sorted(windows, key=lambda window: -window.size):
            if batch:
                padding += batch[0].size - window.size
                paid = 0 if packed else padding
                tokens = (batch[0].size + markers) * (len(batch) + 1) - padding + paid
                if tokens > budget or paid > budget * _PADDING_SHARE:
                    yield self._layout(batch, device)
                    batch, padding = [], 0
            batch.append(window)
        if batch:
            yield self._layout(batch, device)

    def _layout(self, batch: list[Window], device: torch.device) -> Layout:
        row, length, start, size, keep_from, keep_to = torch.tensor(batch, device=device).T[..., None]
        slots = torch.arange(self.opening + batch[0].size + self.closing, device=device)
        in_text = slots - self.opening
        positions = torch.where(in_text < size, start + in_text, length - self.closing + in_text - size)
        positions = torch.where(in_text < 0, slots, positions)
        real = in_text < size + self.closing
        kept = real & (positions >= keep_from) & (positions < keep_to)
        return Layout(row.expand_as(real), positions * real, real, kept)
