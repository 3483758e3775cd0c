"""The tracker contract, and the tracker that every run has."""

import csv
import io
from dataclasses import dataclass
from pathlib import Path

from branchfit.distributed.stop_signal import StopSignal
from branchfit.files import write_text
from branchfit.run.folder import RunFolder
from branchfit.run.outcome import History, Outcome
from branchfit.settings.run import Settings
from branchfit.store.encoder import SavedEncoder
from branchfit.tasks.base import Metrics

_HISTORY = "history.csv"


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


class CsvTracker(Tracker):
    """Writes `history.csv`, a value to a line, since rows differ in what they hold."""

    def __init__(self, tracked: Tracked) -> None:
        self._folder = tracked.folder.path

    def start(self, history: History) -> None:
        write_history(self._folder, history)

    def log(self, row: Metrics) -> None:
        with (self._folder / _HISTORY).open("a", encoding="utf-8", newline="") as file:
            file.write(_lines(row))


def write_history(folder: Path, history: History) -> None:
    write_text(folder / _HISTORY, "step,metric,value\n" + "".join(map(_lines, history)))


def _lines(row: Metrics) -> str:
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows((row["step"], *item) for item in row.items() if item[0] != "step")
    return text.getvalue()
