"""The tracker that every run has."""

import csv
import io
from pathlib import Path

from branchfit.files import write_text
from branchfit.run.outcome import History
from branchfit.tasks.base import Metrics
from branchfit.tracking.tracker import Tracked, Tracker

_FILE_NAME = "history.csv"


class CsvTracker(Tracker):
    """Writes `history.csv`, a value to a line, since rows differ in what they hold."""

    def __init__(self, tracked: Tracked) -> None:
        self._folder = tracked.folder.path

    def start(self, history: History) -> None:
        write_history(self._folder, history)

    def log(self, row: Metrics) -> None:
        with (self._folder / _FILE_NAME).open("a", encoding="utf-8", newline="") as file:
            file.write(_lines(row))


def write_history(folder: Path, history: History) -> None:
    write_text(folder / _FILE_NAME, "step,metric,value\n" + "".join(map(_lines, history)))


def _lines(row: Metrics) -> str:
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows((row["step"], *item) for item in row.items() if item[0] != "step")
    return text.getvalue()
