"""One head's task and rows."""

from dataclasses import dataclass, field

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
    names: list[int] = field(default_factory=list)
    """The document of each class's name, if the head reads them."""

    @property
    def training_rows(self) -> list[list[int]]:
        """Those of the head that is saved, which are all, then those of each head that leaves a fold out."""
        rows = range(len(self.rows["train"]))
        return [[row for row in rows if row not in left_out] for left_out in map(set, [[], *self.folds])]
