"""The trackers that a run's settings call for."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

from branchfit.run.outcome import History, Outcome
from branchfit.settings.run import Settings
from branchfit.tasks.base import Metrics
from branchfit.tracking.tracker import CsvTracker, Tracked, Tracker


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
        from branchfit.tracking.wandb.tracker import check_login

        check_login(settings.logger)


@contextmanager
def tracking(tracked: Tracked) -> Iterator[Tracker]:
    """All the trackers that the settings call for, as one. W&B and Optuna are imported only if they are used."""
    trackers: list[Tracker] = [CsvTracker(tracked)]
    if tracked.settings.trial and not tracked.settings.trial.under_agent:
        from branchfit.tracking.pruner import Pruner

        trackers.append(Pruner(tracked.settings.trial, tracked.stop_signal))
    with ExitStack() as stack:
        if tracked.settings.logger.kind == "wandb":
            from branchfit.tracking.wandb.tracker import WandbTracker

            trackers.append(stack.enter_context(WandbTracker(tracked)))
        yield _Several(trackers)
