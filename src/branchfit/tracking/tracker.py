"""The tracker contract."""

from dataclasses import dataclass

from branchfit.distributed.stop_signal import StopSignal
from branchfit.run.folder import RunFolder
from branchfit.run.outcome import History, Outcome
from branchfit.settings.run import Settings
from branchfit.store.encoder import SavedEncoder
from branchfit.tasks.base import Metrics


@dataclass(frozen=True)
class Tracked:
    """The run that is tracked."""

    settings: Settings
    ranks: int
    folder: RunFolder
    pretrained: SavedEncoder | None
    stop_signal: StopSignal


class Tracker:
    """Tracks nothing."""

    def start(self, history: History) -> None:
        """`history` is what the run has behind it. It is called again for each module that the run trains."""

    def log(self, row: Metrics) -> None:
        pass

    def finish(self, outcome: Outcome) -> None:
        """The model is saved by now."""

    def close(self, error: BaseException | None) -> None:
        """Called last, however the run ends."""
