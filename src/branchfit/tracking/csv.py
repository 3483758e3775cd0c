"""The tracker that every run has."""

import csv
import io

from branchfit.files import write_text
from branchfit.run.outcome import History
from branchfit.tasks.base import Metrics
from branchfit.tracking.tracker import Tracked, Tracker


class CsvTracker(Tracker):
    """Writes `history.csv`, a value to a line, since rows differ in what they hold."""

    def __init__(self, tracked: Tracked) -> None:
        self._path = tracked.folder.path / "history.csv"

    def start(self, history: History) -> None:
        write_text(self._path, "step,metric,value\n" + "".join(map(_lines, history)))

    def log(self, row: Metrics) -> None:
        with self._path.open("a", encoding="utf-8", newline="") as file:
            file.write(_lines(row))


def _lines(row: Metrics) -> str:
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows((row["step"], *item) for item in row.items() if item[0] != "step")
    return text.getvalue()
