"""Trackers: where a run's numbers go while it trains. Only rank 0 has any."""

import csv
import io
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from branchfit.files import write_text
from branchfit.settings.run import Settings
from branchfit.store.encoder import SavedEncoder
from branchfit.tasks.base import Metrics
from branchfit.training.checkpoints import History
from branchfit.training.run_folder import RunFolder
from branchfit.training.stage import Outcome
from branchfit.training.stopping import StopWatch


@dataclass(frozen=True)
class Tracked:
    """The run that is tracked."""

    settings: Settings
    ranks: int
    folder: RunFolder
    pretrained: SavedEncoder | None
    watch: StopWatch


class Tracker:
    """Tracks nothing."""

    def start(self, history: History) -> None:
        """`history` is what a resumed run has behind it."""

    def log(self, row: Metrics) -> None:
        pass

    def finish(self, outcome: Outcome) -> None:
        """The model is saved by now."""

    def close(self, error: BaseException | None) -> None:
        """Called last, however the run ends."""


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


class _Several(Tracker):
    def __init__(self, trackers: Sequence[Tracker]) -> None:
        self._trackers = trackers

    def start(self, history: History) -> None:
        for tracker in self._trackers:
            tracker.start(history)

    def log(self, row: Metrics) -> None:
        for tracker in self._trackers:
            tracker.log(row)

    def finish(self, outcome: Outcome) -> None:
        for tracker in self._trackers:
            tracker.finish(outcome)


def check_trackers(settings: Settings) -> None:
    """Refuse now what would otherwise fail after the data is prepared."""
    if settings.logger.kind == "wandb":
        from branchfit.training.wandb_tracker import check_login

        check_login(settings.logger)


@contextmanager
def tracking(tracked: Tracked) -> Iterator[Tracker]:
    """All the trackers that the settings call for, as one. W&B and Optuna are imported only if they are used."""
    trackers: list[Tracker] = [CsvTracker(tracked)]
    if tracked.settings.trial and not tracked.settings.trial.under_agent:
        from branchfit.experiments.pruner import Pruner

        trackers.append(Pruner(tracked.settings.trial, tracked.watch))
    if tracked.settings.logger.kind == "wandb":
        from branchfit.training.wandb_tracker import WandbTracker

        trackers.append(WandbTracker(tracked))
    ending: BaseException | None = None
    try:
        yield _Several(trackers)
    except BaseException as error:
        ending = error
        raise
    finally:
        for tracker in trackers:
            tracker.close(ending)
