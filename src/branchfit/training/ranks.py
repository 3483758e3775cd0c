"""This process's place among the ranks, and the few collectives that the stages need."""

from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor, distributed

T = TypeVar("T")


@dataclass(frozen=True)
class Ranks:
    rank: int = 0
    size: int = 1
    local_rank: int = 0
    per_node: int = 1

    @property
    def leads(self) -> bool:
        return self.rank == 0

    def share(self, count: int) -> range:
        """This rank's part of `count` things. Each thing goes to exactly one rank."""
        return range(count * self.rank // self.size, count * (self.rank + 1) // self.size)

    def sum(self, values: Tensor) -> Tensor:
        if self.size > 1:
            values = values.clone()
            distributed.all_reduce(values)
        return values

    def wait(self) -> None:
        self.sum(torch.zeros(1))

    def collect(self, value: T) -> list[T]:
        """Every rank's value, in rank order."""
        values = [value] * self.size
        if self.size > 1:
            distributed.all_gather_object(values, value)
        return values

    def join_rows(self, own: Tensor, count: int) -> Tensor:
        """All `count` rows, of which this rank holds its share. Gradients flow back to that share."""
        joined: Tensor = _JoinRows.apply(own, count, self) if self.size > 1 else own
        return joined


class _JoinRows(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, own: Tensor, count: int, ranks: Ranks) -> Tensor:
        share = ranks.share(count)
        ctx.rows, ctx.size = slice(share.start, share.stop), ranks.size
        joined = own.new_zeros(count, *own.shape[1:])
        joined[ctx.rows] = own
        return ranks.sum(joined)

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor, None, None]:
        # Each rank takes the whole batch's loss, and DDP then averages what should be summed.
        return upstream[0][ctx.rows] * ctx.size, None, None
