"""What the runner asks of a stage."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from pathlib import Path

from branchfit.core.planning.setup import Setup
from branchfit.core.steps import Steps
from branchfit.distributed.stop_signal import StopSignal
from branchfit.nn.encoders.base import Encoder
from branchfit.run.outcome import History, Outcome


class Stage(ABC):
    """Building one reads, checks and tokenises the data, and touches nothing but the cache."""

    frozen_encoder: Encoder | None = None
    """The model's encoder, once the stage has opened it as `predict` will."""

    def __init__(self, setup: Setup) -> None:
        self.context = setup.context
        self.settings = setup.context.settings
        self.inputs = setup.inputs
        self.pretrained = setup.pretrained

    @abstractmethod
    def steps(self, stop_signal: StopSignal, scratch: Path) -> Iterator[Steps]:
        """Each is trained before the next is asked for. All ranks see `scratch`, which lasts until the run finishes."""

    def calibrate(self) -> None:  # noqa: B027
        """Finish the trained model before it is saved. Every rank is asked."""

    @abstractmethod
    def save(self, folder: Path) -> None:
        """Write the trained model. Only rank 0 is asked."""

    @abstractmethod
    def score(self, folder: Path, history: History) -> Outcome:
        """Score the model that was saved in `folder`. Every rank is asked."""
