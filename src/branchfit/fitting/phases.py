"""Phases and learning rates (Howard and Ruder, 2018; Smith, 2018).

rate of a group = peak × shape(progress) ÷ decay^(groups above it)
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from itertools import accumulate, pairwise

from branchfit.fitting.schedule import ScheduleSpec


@dataclass(frozen=True)
class Phase:
    steps: range
    """On the run's one step counter."""
    groups: int
    """How many layer groups train, counted from the top."""
    peak_rate: float

    def progress(self, step: int) -> float:
        # The middle of the step, so that a phase of one step does not run at the lowest rate.
        return (step - self.steps.start + 0.5) / len(self.steps)


def plan_phases(schedule: ScheduleSpec, steps_per_epoch: int, groups: int, max_steps: int | None) -> list[Phase]:
    """`max_steps` is shared among the phases in proportion. A phase left with no step is dropped."""
    epochs = [schedule.epochs if phase.epochs is None else phase.epochs for phase in schedule.phases]
    total = max_steps or math.ceil(sum(epochs) * steps_per_epoch)
    ends = [math.floor(total * reached / sum(epochs) + 1e-9) for reached in accumulate(epochs, initial=0.0)]
    return [
        Phase(
            range(*span), groups if phase.groups == "all" else min(phase.groups, groups), schedule.lr * phase.lr_scale
        )
        for phase, span in zip(schedule.phases, pairwise(ends), strict=True)
        if span[0] < span[1]
    ]


def slanted_triangular(progress: float) -> tuple[float, float]:
    """The share of the peak rate, and Adam's momentum."""
    rise, ratio = 0.1, 32
    height = progress / rise if progress < rise else (1 - progress) / (1 - rise)
    return (1 + height * (ratio - 1)) / ratio, 0.9


def one_cycle(progress: float) -> tuple[float, float]:
    """The share of the peak rate, and Adam's momentum."""
    rise = 0.3
    if progress < rise:
        return _cosine(1 / 25, 1, progress / rise), _cosine(0.8, 0.7, progress / rise)
    fall = (progress - rise) / (1 - rise)
    return _cosine(1, 1e-5, fall), _cosine(0.7, 0.8, fall)


def _cosine(first: float, last: float, progress: float) -> float:
    return last + (first - last) * (1 + math.cos(math.pi * progress)) / 2


SHAPES: dict[str, Callable[[float], tuple[float, float]]] = {
    "slanted_triangular": slanted_triangular,
    "one_cycle": one_cycle,
}
