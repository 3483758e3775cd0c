"""A classifier's batches: the rows of a step, and the pieces that the encoder takes them in."""

from collections.abc import Sequence
from math import ceil

import numpy as np
import torch
from torch import Tensor

from branchfit.text.tokenizer import Ids


class RowSampler:
    """A step's rows depend only on the seed and the step, so a run resumes anywhere, on any ranks."""

    def __init__(self, rows: int, batch_size: int, seed: int) -> None:
        self._rows, self._seed = rows, seed
        self.batch_size = batch_size
        self.steps_per_epoch = ceil(rows / batch_size)
        self._epoch = -1

    def rows(self, step: int) -> list[int]:
        """An epoch's last step is filled from its first rows, so batch norm never meets a batch of one."""
        epoch, index = divmod(step, self.steps_per_epoch)
        if epoch != self._epoch:
            self._epoch, self._order = epoch, np.random.default_rng([self._seed, epoch]).permutation(self._rows)
        positions = range(index * self.batch_size, (index + 1) * self.batch_size)
        return list(self._order.take(positions, mode="wrap").tolist())


def pieces(lengths: Sequence[int], token_budget: int, most_padding: int = 1024) -> list[list[int]]:
    """Group positions by length. A piece stays within the budget, padding included, unless it is one text."""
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
    """Join the results of `pieces`."""
    joined = torch.cat(list(results))
    return joined[torch.tensor([position for piece in grouped for position in piece], device=joined.device).argsort()]


def length_mask(lengths: Sequence[int]) -> Tensor:
    return torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]


def padded(documents: Sequence[Ids], device: torch.device) -> tuple[Tensor, Tensor]:
    """Ids and their mask, each [batch, tokens]."""
    mask = length_mask([len(ids) for ids in documents])
    ids = torch.zeros(mask.shape, dtype=torch.long).masked_scatter_(
        mask, torch.from_numpy(np.concatenate(documents)).long()
    )
    return ids.to(device), mask.to(device)
