"""One head's task and rows."""

from dataclasses import dataclass

from torch import Tensor

from branchfit.data.labelled import Labelled
from branchfit.tasks import TaskSpec


@dataclass
class HeadPlan:
    name: str
    columns: tuple[str, ...]
    group: tuple[str, str] | None
    """The group's column and value."""
    task: TaskSpec
    rows: dict[str, Labelled]
    documents: dict[str, list[int]]
    """Each row's place among the run's documents."""
    targets: dict[str, Tensor]
    folds: list[list[int]]
    """If there are any, `validation` is the training rows, each scored by a head that did not see its fold."""
