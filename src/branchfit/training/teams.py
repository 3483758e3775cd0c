"""How many heads share a run's steps.

A team is the heads that take a step together. It is small, so that memory does not grow with the
number of heads, and its members have about as many rows, so that each gets its own number of epochs.
Teams take turns, spread evenly over an epoch, so that each follows the whole rate schedule.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from branchfit.data.batches import Places, RowSampler
from branchfit.nn.readout import Readout
from branchfit.tasks.base import Task

_MOST_MEMBERS = 16
_LEAST_SHARE_OF_ROWS = 0.7


@dataclass(frozen=True)
class Learner:
    readout: Readout
    task: Task
    documents: tuple[int, ...]
    targets: Tensor
    places: Places | None = None


class Teams:
    def __init__(
        self, learners: Sequence[Learner], batch_size: int, seed: int, least_turns: int = 0, as_one: bool = False
    ) -> None:
        """With `as_one`, every learner takes every step."""
        teams = [list(learners)] if as_one else _by_size(learners)
        self._teams = [_by_documents(team, batch_size, seed) for team in teams]
        turns = [
            ((turn + 0.5) / steps, index, turn, steps)
            for index, team in enumerate(self._teams)
            for steps in [max(team[0][0].steps_per_epoch, least_turns)]
            for turn in range(steps)
        ]
        self._turns = [turn[1:] for turn in sorted(turns)]
        self.steps_per_epoch = len(self._turns)

    def __len__(self) -> int:
        return len(self._teams)

    def step(self, step: int) -> list[tuple[list[int], list[Learner]]]:
        """The step's rows, for each set of learners that has the same documents."""
        epoch, position = divmod(step, self.steps_per_epoch)
        team, turn, steps = self._turns[position]
        return [(sampler.rows(epoch * steps + turn), learners) for sampler, learners in self._teams[team]]


def _by_size(learners: Sequence[Learner]) -> list[list[Learner]]:
    teams: list[list[Learner]] = []
    for learner in sorted(learners, key=lambda learner: (-len(learner.documents), learner.documents)):
        team = teams[-1] if teams else []
        if 0 < len(team) < _MOST_MEMBERS and len(learner.documents) >= _LEAST_SHARE_OF_ROWS * len(team[0].documents):
            team.append(learner)
        else:
            teams.append([learner])
    return teams


def _by_documents(team: list[Learner], batch_size: int, seed: int) -> list[tuple[RowSampler, list[Learner]]]:
    alike = defaultdict(list)
    for learner in team:
        alike[learner.documents].append(learner)
    return [(RowSampler(len(rows), batch_size, seed, own[0].places), own) for rows, own in alike.items()]
