"""A transformer's overlapping windows, as batches of tensors."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from branchfit.runtime.batches import micro_batches, packed_batches
from branchfit.runtime.windows import Window, Windowing

# Of the text that fits in a window.
_OVERLAP = 1 / 8
# Of a batch's budget. More padding than this costs more than another call to the model.
_PADDING_SHARE = 1 / 32


class Layout(NamedTuple):
    """Windows as a batch. Each tensor is [windows, slots]."""

    rows: Tensor
    positions: Tensor
    real: Tensor
    kept: Tensor


class TensorWindowing(Windowing):
    def __init__(self, length: int, opening: int, closing: int, causal: bool) -> None:
        overlap = int((length - opening - closing) * _OVERLAP)
        super().__init__(length, opening, closing, causal, overlap)

    def batches(
        self, windows: list[Window], budget: int, device: torch.device, packed: bool = False
    ) -> Iterator[Layout]:
        """Windows of nearly one length go together, about `budget` tokens at a time. Padding is free if `packed`."""
        windows = sorted(windows, key=lambda window: -window.size)
        lengths = [self.opening + window.size + self.closing for window in windows]
        most_padding = int(budget * _PADDING_SHARE)
        for batch in packed_batches(lengths, budget) if packed else micro_batches(lengths, budget, most_padding):
            yield self._layout([windows[at] for at in batch], device)

    def _layout(self, batch: list[Window], device: torch.device) -> Layout:
        row, length, start, size, keep_from, keep_to = torch.tensor(batch, device=device).T[..., None]
        slots = torch.arange(self.opening + batch[0].size + self.closing, device=device)
        in_text = slots - self.opening
        positions = torch.where(in_text < size, start + in_text, length - self.closing + in_text - size)
        positions = torch.where(in_text < 0, slots, positions)
        real = in_text < size + self.closing
        kept = real & (positions >= keep_from) & (positions < keep_to)
        return Layout(row.expand_as(real), positions * real, real, kept)
