"""A classifier's batches: the rows of a step, and the micro-batches that the encoder takes them in."""

from collections.abc import Sequence
from math import ceil

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from branchfit.text.tokenizer import Ids

Places = NDArray[np.float64]
# So that a row meets other rows in each epoch.
_JITTER = 0.1
TOKEN_BUDGET = 16384
"""The padded tokens that an encoder takes at once."""
MOST_PADDING = 1024
"""How many padded tokens cost as much as one more micro-batch."""


class RowSampler:
    """A step's rows depend only on the seed and the step, so a run resumes anywhere, on any ranks."""

    def __init__(self, rows: int, batch_size: int, seed: int, places: Places | None = None) -> None:
        """With `places`, from `length_places`, a step takes rows that stand near each other."""
        self._rows, self._seed, self._places = rows, seed, places
        self.batch_size = batch_size
        self.steps_per_epoch = ceil(rows / batch_size)
        self._epoch = -1

    def rows(self, step: int) -> list[int]:
        """An epoch's last step is filled from its first rows, so batch norm never meets a batch of one."""
        epoch, index = divmod(step, self.steps_per_epoch)
        if epoch != self._epoch:
            self._epoch, self._steps = epoch, self._draw(np.random.default_rng([self._seed, epoch]))
        return list(self._steps[index].tolist())

    def _draw(self, random: np.random.Generator) -> NDArray[np.int64]:
        shape = self.steps_per_epoch, self.batch_size
        if self._places is None:
            return np.resize(random.permutation(self._rows), shape)
        order = (self._places + random.uniform(0, _JITTER, self._rows)).argsort()
        return random.permutation(np.resize(order, shape))


def length_places(lengths: Sequence[int], classes: Sequence[str]) -> Places:
    """Each row's rank by length within its class, from 0 to 1.

    Sorted by length alone, a step would hold one class wherever length tells the classes apart, and
    batch norm would then remove the very difference to be learned.
    """
    _, numbers, sizes = np.unique(classes, return_inverse=True, return_counts=True)
    ranks = np.lexsort(np.stack([np.asarray(lengths), numbers])).argsort() - (sizes.cumsum() - sizes)[numbers]
    return np.asarray((ranks + 0.5) / sizes[numbers])


def micro_batches(lengths: Sequence[int], token_budget: int, most_padding: int = MOST_PADDING) -> list[list[int]]:
    """Group positions by length. A micro-batch stays within the budget, padding included, unless it is one text."""
    result: list[list[int]] = []
    longest = padding = 0
    for position in sorted(range(len(lengths)), key=lambda position: -lengths[position]):
        padding += longest - lengths[position]
        if not result or longest * (len(result[-1]) + 1) > token_budget or padding > most_padding:
            result.append([])
            longest, padding = lengths[position], 0
        result[-1].append(position)
    return result


def in_input_order(results: Sequence[Tensor], grouped: Sequence[Sequence[int]]) -> Tensor:
    """Join the results of `micro_batches`."""
    joined = torch.cat(list(results))
    return joined[
        torch.tensor([position for micro_batch in grouped for position in micro_batch], device=joined.device).argsort()
    ]


def length_mask(lengths: Sequence[int]) -> Tensor:
    return torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]


def padded(documents: Sequence[Ids], device: torch.device) -> tuple[Tensor, Tensor]:
    """Ids and their mask, each [batch, tokens]."""
    lengths = np.array([len(ids) for ids in documents])
    mask = np.arange(lengths.max()) < lengths[:, None]
    ids = np.zeros(mask.shape, np.int64)
    ids[mask] = np.concatenate(documents)
    return torch.from_numpy(ids).to(device), torch.from_numpy(mask).to(device)
