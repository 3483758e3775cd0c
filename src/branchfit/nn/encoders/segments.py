"""Cut a padded batch into segments of time, each with only the rows whose texts have not ended."""

from collections.abc import Iterator
from typing import NamedTuple

from torch import Tensor

# Sizes are multiples of this, since oneDNN builds a kernel for each shape.
_STEP = 16
# Each call packs the weights anew, which costs about as much as this many tokens.
_MOST_PADDING = 96
# Beyond this, a CPU only has more gates to hold.
_MOST_TOKENS = 3072


class Segment(NamedTuple):
    start: int
    size: int
    rows: int
    """Counted from the first, so a batch sorted with its longest text first gains the most."""


def segments(mask: Tensor, window: int) -> Iterator[Segment]:
    """None crosses a multiple of `window`. A GPU takes whole windows, and is not stalled to read the mask."""
    total = mask.shape[1]
    if mask.is_cuda:
        yield from (Segment(start, min(window, total - start), len(mask)) for start in range(0, total, window))
        return
    lengths, start = mask.sum(1).tolist(), 0
    while start < total:
        rows = max((row + 1 for row, length in enumerate(lengths) if length > start), default=1)
        limit = min(total, start - start % window + window)
        stop = min(limit, start + _STEP)
        while stop < limit and (stop + _STEP - start) * rows <= _MOST_TOKENS:
            if sum(max(0, stop + _STEP - max(length, start)) for length in lengths[:rows]) > _MOST_PADDING:
                break
            stop = min(limit, stop + _STEP)
        yield Segment(start, stop - start, rows)
        start = stop
