"""This process's place among the ranks, and the few collectives that the stages need."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor, distributed

from branchfit.errors import BranchFitError

T = TypeVar("T")
# NFS may hide a new file from other nodes for a minute.
_SECONDS_TO_APPEAR = 90


@dataclass(frozen=True)
class Ranks:
    rank: int = 0
    world_size: int = 1
    local_rank: int = 0
    per_node: int = 1

    @property
    def is_global_zero(self) -> bool:
        return self.rank == 0

    def shard(self, count: int) -> range:
        """This rank's part of `count` things. Each thing goes to exactly one rank."""
        return range(count * self.rank // self.world_size, count * (self.rank + 1) // self.world_size)

    def all_reduce(self, values: Tensor) -> Tensor:
        if self.world_size == 1:
            return values
        # A group that Lightning made for GPUs has no backend for the CPU.
        summed = values.to("cuda" if distributed.get_backend() == "nccl" else values.device, copy=True)
        distributed.all_reduce(summed)
        return summed.to(values.device)

    def barrier(self) -> None:
        self.all_reduce(torch.zeros(1))

    def barrier_on_file(self, path: Path) -> None:
        """Wait for every rank, and then until each sees what rank 0 has written at `path`."""
        self.barrier()
        deadline = time.monotonic() + _SECONDS_TO_APPEAR
        while not path.exists() and time.monotonic() < deadline:
            time.sleep(0.5)
        if not all(seen := self.all_gather(path.exists())):
            raise BranchFitError(f"rank {seen.index(False)} does not see {path}: set out= to a folder on a shared disk")

    @contextmanager
    def global_zero_first(self) -> Iterator[None]:
        """Rank 0 fills the caches, and meets any bad input, before the others start."""
        if not self.is_global_zero:
            self.barrier()
        yield
        if self.is_global_zero:
            self.barrier()

    def all_gather(self, value: T) -> list[T]:
        """Every rank's value, in rank order."""
        values = [value] * self.world_size
        if self.world_size > 1:
            distributed.all_gather_object(values, value)
        return values

    def all_gather_rows(self, own: Tensor, count: int) -> Tensor:
        """All `count` rows, of which this rank holds its shard. Gradients flow back to that shard."""
        joined: Tensor = _AllGatherRows.apply(own, count, self) if self.world_size > 1 else own
        return joined


class _AllGatherRows(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, own: Tensor, count: int, ranks: Ranks) -> Tensor:
        shard = ranks.shard(count)
        ctx.rows, ctx.size = slice(shard.start, shard.stop), ranks.world_size
        joined = own.new_zeros(count, *own.shape[1:])
        joined[ctx.rows] = own
        return ranks.all_reduce(joined)

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor, None, None]:
        # Each rank takes the whole batch's loss, and DDP then averages what should be summed.
        return upstream[0][ctx.rows] * ctx.size, None, None
