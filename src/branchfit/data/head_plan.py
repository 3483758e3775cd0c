"""One head's task and rows."""

from collections.abc import Iterable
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
    lone: frozenset[int] = frozenset()
    """Cross-validated rows whose class has no other. They are scored, but tell nothing of how sure a head should be."""

    def evidence(self, rows: Iterable[int]) -> list[int]:
        """Those of these validation rows that a head is calibrated and weighed on."""
        return [row for row in rows if row not in self.lone]

    @property
    def training_rows(self) -> list[list[int]]:
        """Those of the head that is saved, which are all, then those of each head that leaves a fold out."""
        rows = range(len(self.rows["train"]))
        return [[row for row in rows if row not in left_out] for left_out in map(set, [[], *self.folds])]
