"""Trackers: where a run's numbers go while it trains. Only rank 0 has a real one."""

import csv
import io

from branchfit.files import write_text
from branchfit.settings.run import Settings
from branchfit.tasks.base import Metrics
from branchfit.training.checkpoints import History
from branchfit.training.run_folder import RunFolder
from branchfit.training.stage import Outcome


class Tracker:
    """Tracks nothing."""

    def __init__(self, settings: Settings, folder: RunFolder) -> None:
        self.settings, self.folder = settings, folder

    def start(self, history: History) -> None:
        """`history` is what a resumed run has behind it."""

    def log(self, row: Metrics) -> None:
        pass

    def finish(self, outcome: Outcome) -> None:
        pass

    def close(self) -> None:
        """Called last, however the run ends."""


class CsvTracker(Tracker):
    """Writes `history.csv`, a value to a line, since rows differ in what they hold."""

    def start(self, history: History) -> None:
        write_text(self.folder.path / "history.csv", "step,metric,value\n" + "".join(map(_lines, history)))

    def log(self, row: Metrics) -> None:
        with (self.folder.path / "history.csv").open("a", encoding="utf-8", newline="") as file:
            file.write(_lines(row))


def _lines(row: Metrics) -> str:
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows((row["step"], *item) for item in row.items() if item[0] != "step")
    return text.getvalue()


TRACKERS: dict[str, type[Tracker]] = {"csv": CsvTracker}
