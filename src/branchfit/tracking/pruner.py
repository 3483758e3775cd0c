"""A sweep's journal, which processes on a shared disk append to, and the pruner that reports to it."""

import optuna
from optuna.pruners import BasePruner, NopPruner, SuccessiveHalvingPruner
from optuna.storages import JournalStorage
from optuna.storages.journal import JournalFileBackend, JournalFileOpenLock

from branchfit.distributed.stop_signal import StopSignal
from branchfit.errors import BranchFitError
from branchfit.run.outcome import History
from branchfit.run.stop import Stop
from branchfit.settings.trial import TrialSettings
from branchfit.tasks.base import Metrics
from branchfit.tracking.tracker import Tracker

STUDY = "sweep"


def open_journal(path: str) -> JournalStorage:
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    # The default lock is a symbolic link, which Windows does not let users make.
    return JournalStorage(JournalFileBackend(path, JournalFileOpenLock(path)))


class UnloggedMetricError(BranchFitError):
    """No other trial will fare better."""


class Pruner(Tracker):
    """Reports a trial's validation scores to Optuna from rank 0, and stops the trial if it falls behind."""

    def __init__(self, settings: TrialSettings, stop_signal: StopSignal) -> None:
        assert settings.journal is not None
        self._metric, self._stop_signal = settings.metric, stop_signal
        rule: BasePruner = NopPruner()
        if settings.pruning:
            # What W&B calls hyperband is one bracket of asynchronous successive halving.
            rule = SuccessiveHalvingPruner(settings.pruning.first_rung, settings.pruning.eta)
        storage = open_journal(settings.journal)
        study = optuna.load_study(study_name=STUDY, storage=storage, pruner=rule)
        trial = storage.get_trial_id_from_study_id_trial_number(storage.get_study_id_from_name(STUDY), settings.number)
        self._trial = optuna.Trial(study, trial)
        self._reported = set(storage.get_trial(trial).intermediate_values)
        self._validations = 0

    def start(self, history: History) -> None:
        self._validations = 0
        for row in history:
            self.log(row)

    def log(self, row: Metrics) -> None:
        if self._metric in row:
            if self._validations not in self._reported:
                self._trial.report(row[self._metric], self._validations)
                if self._trial.should_prune():
                    self._stop_signal.ask(Stop.PRUNED)
            self._validations += 1
        elif not any(key.startswith("train/") for key in row):
            logged = [key for key in row if key.startswith("validation/")]
            fix = f"set metric.name to one of {', '.join(logged[:8])}"
            raise UnloggedMetricError(
                f"trials do not log {self._metric}: {fix if logged else 'give data.validation, or raise data.holdout'}"
            )
