"""A classifier's batches: the rows of a step, and the micro-batches that the encoder takes them in."""

from collections.abc import Sequence
from math import ceil

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from branchfit.runtime.batches import padded_ids
from branchfit.text.tokenizer import Ids

Places = NDArray[np.float64]
# So that a row meets other rows in each epoch.
_JITTER = 0.1
TOKEN_BUDGET = 16384
"""The padded tokens that an encoder takes at once."""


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
    ids, mask = padded_ids(documents)
    return torch.from_numpy(ids).to(device), torch.from_numpy(mask).to(device)
