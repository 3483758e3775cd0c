"""What the runner asks of a stage."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from pathlib import Path
from typing import ClassVar

from torch import Tensor

from branchfit.data.inputs import Inputs
from branchfit.data.labelled import Labelled
from branchfit.nn.readout import Readout
from branchfit.store.encoder import SavedEncoder
from branchfit.tasks.base import Metrics, Task
from branchfit.training.checkpoints import History
from branchfit.training.module import Context, StageModule
from branchfit.training.stopping import StopWatch


@dataclass(frozen=True)
class Scored:
    """What a saved head made of one split."""

    head: str
    split: str
    task: Task
    rows: Labelled
    targets: Tensor
    logits: Tensor
    fold_readouts: dict[int, Readout] = field(default_factory=dict)
    """By row, what scored it in the saved head's place, under cross-validation."""


@dataclass
class Outcome:
    encoder: str
    metrics: Metrics
    warnings: list[str] = field(default_factory=list)
    scored: list[Scored] = field(default_factory=list)


class Stage(ABC):
    """Building one reads, checks and tokenises the data, and touches nothing but the cache."""

    roles: ClassVar[tuple[str, ...]]
    """The data that it reads."""

    def __init__(self, context: Context, inputs: Inputs, pretrained: SavedEncoder | None) -> None:
        self.context, self.inputs, self.pretrained = context, inputs, pretrained
        self.settings = context.settings

    @abstractmethod
    def module(self, watch: StopWatch) -> StageModule: ...

    def settle(self) -> None:  # noqa: B027
        """Finish the trained model before it is saved. Every rank is asked."""

    @abstractmethod
    def save(self, folder: Path) -> None:
        """Write the trained model. Only rank 0 is asked."""

    @abstractmethod
    def score(self, folder: Path, history: History) -> Outcome:
        """Score the model that was saved in `folder`. Every rank is asked."""
