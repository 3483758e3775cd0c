"""How many heads share a run's steps.

A head group is the heads that take a step together. It is small, so that memory does not grow with the
number of heads, and its members have about as many rows, so that each gets its own number of epochs.
Groups take turns, spread evenly over an epoch, so that each follows the whole rate schedule.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from math import ceil
from typing import Self

from torch import Tensor

from branchfit.data.batches import Places, RowSampler
from branchfit.fitting.schedule import ScheduleSpec
from branchfit.nn.readout import Readout
from branchfit.tasks.base import Task

_MOST_MEMBERS = 16
_LEAST_SHARE_OF_ROWS = 0.7


@dataclass(frozen=True)
class HeadJob:
    readout: Readout
    task: Task
    documents: tuple[int, ...]
    targets: Tensor
    places: Places | None = None


class HeadGroups:
    def __init__(
        self, jobs: Sequence[HeadJob], batch_size: int, seed: int, least_turns: int = 0, as_one: bool = False
    ) -> None:
        """With `as_one`, every job takes every step."""
        groups = [list(jobs)] if as_one else _by_size(jobs)
        self._groups = [_by_documents(group, batch_size, seed) for group in groups]
        turns = [
            ((turn + 0.5) / steps, index, turn, steps)
            for index, group in enumerate(self._groups)
            for steps in [max(group[0][0].steps_per_epoch, least_turns)]
            for turn in range(steps)
        ]
        self._turns = [turn[1:] for turn in sorted(turns)]
        self.steps_per_epoch = len(self._turns)

    @classmethod
    def on_schedule(cls, jobs: Sequence[HeadJob], schedule: ScheduleSpec, seed: int) -> Self:
        """With epochs long enough that each head takes `schedule.min_steps`."""
        least_steps = schedule.least_steps(max(job.readout.outputs for job in jobs), jobs[0].readout.head_spec)
        return cls(jobs, schedule.batch_size, seed, ceil(least_steps / schedule.epochs))

    def __len__(self) -> int:
        return len(self._groups)

    def step(self, step: int) -> list[tuple[list[int], list[HeadJob]]]:
        """The step's rows, for each set of jobs that has the same documents and adapter."""
        epoch, position = divmod(step, self.steps_per_epoch)
        group, turn, steps = self._turns[position]
        return [(sampler.rows(epoch * steps + turn), jobs) for sampler, jobs in self._groups[group]]


def _by_size(jobs: Sequence[HeadJob]) -> list[list[HeadJob]]:
    groups: list[list[HeadJob]] = []
    for job in sorted(jobs, key=lambda job: (-len(job.documents), job.documents)):
        group = groups[-1] if groups else []
        if 0 < len(group) < _MOST_MEMBERS and len(job.documents) >= _LEAST_SHARE_OF_ROWS * len(group[0].documents):
            group.append(job)
        else:
            groups.append([job])
    return groups


def _by_documents(group: list[HeadJob], batch_size: int, seed: int) -> list[tuple[RowSampler, list[HeadJob]]]:
    alike = defaultdict(list)
    for job in group:
        alike[job.documents, job.readout.selection.adapter].append(job)
    return [(RowSampler(len(rows), batch_size, seed, own[0].places), own) for (rows, _), own in alike.items()]
