"""Which texts an encoder takes together. Texts are named by their positions, and one over the budget goes alone."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

MOST_PADDING = 1024
"""How many padded tokens cost as much as one more micro-batch."""


def micro_batches(lengths: Sequence[int], token_budget: int, most_padding: int = MOST_PADDING) -> list[list[int]]:
    """Texts of like length go together, the longest first. Their padding counts towards the budget."""
    batches: list[list[int]] = []
    longest = padding = 0
    for position in sorted(range(len(lengths)), key=lambda position: -lengths[position]):
        padding += longest - lengths[position]
        if not batches or longest * (len(batches[-1]) + 1) > token_budget or padding > most_padding:
            batches.append([])
            longest = lengths[position]
            padding = 0
        batches[-1].append(position)
    return batches


def packed_batches(lengths: Sequence[int], budget: int) -> list[list[int]]:
    """For work that needs no padding: texts go together in their given order."""
    batches: list[list[int]] = []
    total = 0
    for position, length in enumerate(lengths):
        total += length
        if not batches or total > budget:
            batches.append([])
            total = length
        batches[-1].append(position)
    return batches


def padded_ids(texts: Sequence[NDArray[Any]]) -> tuple[NDArray[np.int64], NDArray[np.bool_]]:
    """Ids and their mask, each [batch, tokens]."""
    lengths = np.array([len(ids) for ids in texts])
    mask = np.arange(lengths.max()) < lengths[:, None]
    ids = np.zeros(mask.shape, np.int64)
    ids[mask] = np.concatenate(texts)
    return ids, mask
