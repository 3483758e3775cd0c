"""Overlapping windows, for a transformer, cut as `branchfit.nn.encoders.windows` cuts them."""

from collections.abc import Iterator
from dataclasses import dataclass
from math import ceil

import numpy as np

from .tokenizer import Ids


@dataclass(frozen=True)
class Windowing:
    length: int
    opening: int
    closing: int
    causal: bool
    overlap: int

    def cut(self, ids: Ids) -> Iterator[tuple[Ids, slice]]:
        """Each window, between the text's markers, and its tokens whose states count. Together those are the text."""
        end, room = len(ids) - self.closing, self.length - self.opening - self.closing
        advance = end - self.opening - self.overlap
        count = max(1, ceil(advance / (room - self.overlap)))
        stride = room - self.overlap if self.causal else ceil(advance / count)
        first_kept = self.opening + (self.overlap if self.causal else self.overlap // 2)
        for index in range(count):
            start = self.opening + index * stride
            text = ids[start : min(start + stride + self.overlap, end)]
            kept = slice(first_kept if index else 0, first_kept + stride if index < count - 1 else None)
            yield np.concatenate([ids[: self.opening], text, ids[end:]]), kept
