"""Overlapping windows, for a model that reads a limited number of tokens at once.

Every window repeats its document's opening and closing markers around a segment of the text. The overlap
is only context: each token takes its state from exactly one window.
"""

from dataclasses import dataclass
from itertools import pairwise
from math import ceil
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray


class Window(NamedTuple):
    """Positions count from the document's first marker."""

    row: int
    document_length: int
    start: int
    size: int
    """The text's tokens, without the markers."""
    keep_from: int
    keep_to: int


@dataclass(frozen=True)
class Windowing:
    length: int
    opening: int
    closing: int
    """How many markers stand before and after a text."""
    causal: bool
    overlap: int

    @property
    def room(self) -> int:
        """How much text fits in a window."""
        return self.length - self.opening - self.closing

    def cut(self, row: int, length: int) -> list[Window]:
        """The windows of a document with this many tokens, in order."""
        advance = length - self.opening - self.closing - self.overlap
        count = max(1, ceil(advance / (self.room - self.overlap)))
        # Equal windows cost the least attention. A causal model's must not depend on how the text goes on.
        stride = self.room - self.overlap if self.causal else ceil(advance / count)
        starts = [self.opening + index * stride for index in range(count)]
        context = self.overlap if self.causal else self.overlap // 2
        bounds = pairwise([0, *(start + context for start in starts[1:]), length])
        return [
            Window(row, length, start, min(stride + self.overlap, length - self.closing - start), *kept)
            for start, kept in zip(starts, bounds, strict=True)
        ]

    def tokens(self, window: Window, ids: NDArray[Any]) -> NDArray[Any]:
        """A window's part of its document's ids, between the markers."""
        text = ids[window.start : window.start + window.size]
        return np.concatenate([ids[: self.opening], text, ids[len(ids) - self.closing :]])

    def kept(self, window: Window) -> slice:
        """Those of its `tokens` that take their states from this window."""
        shift = self.opening - window.start
        return slice(window.keep_from + shift, window.keep_to + shift)
