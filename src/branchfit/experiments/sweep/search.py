"""A sweep run through Optuna, by any number of processes that share its folder."""

import json
import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import count, islice
from pathlib import Path

import optuna
import torch
from optuna.samplers import RandomSampler, TPESampler
from optuna.trial import FrozenTrial, TrialState

from branchfit.console import log
from branchfit.errors import BranchFitError
from branchfit.experiments.sweep.file import read_sweep
from branchfit.experiments.trial import as_trial, key_of, last_wins, run_trial
from branchfit.files import digest
from branchfit.locks import locked
from branchfit.run.stop import Stop, Stopped
from branchfit.settings.compose import compose_settings
from branchfit.settings.run import Settings
from branchfit.settings.trial import TrialSettings
from branchfit.tracking.pruner import STUDY, UnloggedMetricError, open_journal
from branchfit.tracking.selection import check_trackers
from branchfit.training.launch import prepare

_TRIALS_WITH_NO_CAP = 20
_FAILURES_IN_A_ROW = 3


class Search:
    def __init__(self, path: Path, overrides: Sequence[str]) -> None:
        """Checks the file, its keys and the data. An override fixes a key that the file would sweep."""
        self._path, self.sweep = path, read_sweep(path)
        self.fixed = last_wins([*self.sweep.overrides, *overrides])
        given = set(map(key_of, overrides))
        self._space = {key: entry for key, entry in self.sweep.parameters.items() if key_of(key) not in given}
        if not self._space:
            raise BranchFitError(f"the overrides fix every parameter of {path}: leave one out, or use branchfit train")
        example = self._example(0)
        # A sweep is known by its search and its data, so that another one in the same folder is kept apart.
        searched = self.sweep.model_dump(mode="json", include={"method", "metric", "early_terminate"})
        searched["metric"].pop("target")
        space = [(key, entry.examples, entry.distribution, entry.q) for key, entry in self._space.items()]
        trial = as_trial(example, TrialSettings(sweep=""), Path("runs")).model_copy(update={"out": None})
        self._id = digest(searched, space, prepare(trial).folder.name)[:6]
        self.name = f"{path.stem}-{self._id}"
        self.folder = Path(example.out or f"runs/sweep-{self.name}").expanduser()
        self._journal = self.folder / f"sweep-{self._id}.journal"
        self._settings = example
        if not self._journal.exists():
            for index in range(1, max(len(entry.examples) for entry in self._space.values())):
                self._example(index)

    def _example(self, index: int) -> Settings:
        """Between them, a few of these hold every listed value and both ends of every range."""
        chosen = [f"{key}={entry.examples[index % len(entry.examples)]}" for key, entry in self._space.items()]
        try:
            return compose_settings(self.overrides(chosen))
        except BranchFitError as error:
            raise BranchFitError(f"{self._path} and its overrides: {error}") from None

    def overrides(self, chosen: Sequence[str]) -> list[str]:
        return last_wins([*self.fixed, *chosen])

    def trial_folder(self, number: int) -> Path:
        return self.folder / f"trial-{number:03d}-{self._id}"

    def trials(self) -> list[FrozenTrial]:
        return self._study().trials if self._journal.exists() else []

    def _study(self) -> optuna.Study:
        storage = open_journal(str(self._journal))
        return optuna.create_study(
            storage=storage, study_name=STUDY, direction=self.sweep.metric.goal, load_if_exists=True
        )

    def run(self, most: int | None) -> None:
        """Run up to `most` trials. Raises `Stopped` if one was interrupted, which a later call resumes."""
        if most == 0:
            return
        check_trackers(self._settings)
        self.folder.mkdir(parents=True, exist_ok=True)
        study = self._study()
        ran = failures = 0
        for _ in islice(count(), most):
            with self._next_trial(study, self._cap(most)) as trial:
                if trial is None:
                    break
                failures = 0 if self._attempt(study, trial) else failures + 1
            ran += 1
            if failures == _FAILURES_IN_A_ROW:
                break
        if failures and failures in (ran, _FAILURES_IN_A_ROW):
            what = "the trial" if failures == 1 else f"{failures} trials in a row"
            raise BranchFitError(f"{what} failed: fix the cause above, and run the command again")

    def _cap(self, most: int | None) -> float:
        if self.sweep.method == "grid":
            return min(math.prod(len(entry.choices) for entry in self._space.values()), self.sweep.run_cap or math.inf)
        return self.sweep.run_cap or (math.inf if most else _TRIALS_WITH_NO_CAP)

    @contextmanager
    def _next_trial(self, study: optuna.Study, cap: float) -> Iterator[FrozenTrial | None]:
        """A trial is locked while it runs, so an unfinished one with a free lock was interrupted. Those go first."""
        with ExitStack() as held:

            def lock(trial: FrozenTrial) -> bool:
                try:
                    held.enter_context(locked(self.folder / f".{self._id}-{trial.number}.lock", timeout=0))
                except TimeoutError:
                    return False
                # Its owner may have finished it since it was listed.
                return study.get_trials(deepcopy=False)[trial.number].state is TrialState.RUNNING

            with locked(self.folder / f".{self._id}.lock"):
                unfinished = study.get_trials(states=[TrialState.RUNNING])
                trial = next((trial for trial in unfinished if "chosen" in trial.user_attrs and lock(trial)), None)
                if trial is None and len(study.get_trials(deepcopy=False)) < cap and not self._reached_target(study):
                    lock(trial := self._propose(study))
            yield trial

    def _reached_target(self, study: optuna.Study) -> bool:
        metric = self.sweep.metric
        if metric.target is None or not study.get_trials(deepcopy=False, states=[TrialState.COMPLETE]):
            return False
        return study.best_value >= metric.target if metric.goal == "maximize" else study.best_value <= metric.target

    def _propose(self, study: optuna.Study) -> FrozenTrial:
        number = len(study.get_trials(deepcopy=False))
        # Seeded by the trial, since processes with one seed would all propose the same settings.
        seed = int(digest(self._settings.seed, number)[:8], 16)
        bayes = self.sweep.method == "bayes"
        study.sampler = TPESampler(seed=seed, constant_liar=True) if bayes else RandomSampler(seed)
        trial, chosen = study.ask(), []
        for key, entry in self._space.items():
            if self.sweep.method == "grid":
                number, position = divmod(number, len(entry.choices))
                chosen.append(f"{key}={entry.choices[position]}")
            else:
                chosen.append(f"{key}={entry.suggest(key, trial)}")
        trial.set_user_attr("chosen", chosen)
        return study.get_trials(deepcopy=False)[trial.number]

    def _attempt(self, study: optuna.Study, trial: FrozenTrial) -> bool:
        """Whether the trial did not fail."""
        number, metric, stopping = trial.number, self.sweep.metric.name, self.sweep.early_terminate
        log.info(f"Trial {number}: {' '.join(trial.user_attrs['chosen'])}")
        own = TrialSettings(
            sweep=self.name,
            journal=str(self._journal),
            number=number,
            metric=metric,
            pruning=stopping.pruning if stopping else None,
        )
        try:
            settings = compose_settings(self.overrides(trial.user_attrs["chosen"]))
            folder = run_trial(as_trial(settings, own, self.trial_folder(number)))
        except Stopped as stopped:
            if stopped.reason is not Stop.PRUNED:
                raise
            study.tell(number, state=TrialState.PRUNED)
            return True
        except (BranchFitError, torch.OutOfMemoryError) as error:
            study.tell(number, state=TrialState.FAIL)
            if isinstance(error, UnloggedMetricError):
                raise
            log.warning(f"trial {number} failed: {error}")
            return False
        score = json.loads(folder.metrics.read_bytes())[metric]
        study.tell(number, score)
        log.info(f"Trial {number} ended with {metric} {score:.4g}")
        return True
