"""`branchfit train` as the child of a W&B agent."""

import os
import shlex
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import yaml

from branchfit.console import log
from branchfit.errors import BranchFitError
from branchfit.experiments.trial import as_trial, key_of, last_wins, run_trial
from branchfit.run.stop import Stop, Stopped
from branchfit.settings.compose import compose_settings
from branchfit.settings.trial import TrialSettings


def run_agents_trial(arguments: Sequence[str]) -> None:
    with _status_reported():
        settings = compose_settings(last_wins(["logger=wandb", *arguments, *_users_overrides()]))
        sweep, run = os.environ["WANDB_SWEEP_ID"], os.environ["WANDB_RUN_ID"]
        # By the run's id, since an agent may propose the same settings twice, and hands a preempted run out again.
        out = Path(settings.out or f"runs/sweep-{sweep}") / f"trial-{run}"
        try:
            log.info(f"Finished the trial in {run_trial(as_trial(settings, TrialSettings(sweep=sweep), out)).path}")
        except Stopped as stopped:
            # An agent counts any other status as a failure.
            if stopped.reason is not Stop.PRUNED:
                sys.exit(stopped.reason.exit_code)


def _users_overrides() -> list[str]:
    """An agent takes no arguments for its trials, so the data's settings come by a variable."""
    try:
        overrides = [word for word in shlex.split(os.environ.get("BRANCHFIT_OVERRIDES", "")) if word]
    except ValueError as error:
        raise BranchFitError(f"cannot read BRANCHFIT_OVERRIDES ({error}): quote it as in a shell") from None
    proposed = os.environ.get("WANDB_SWEEP_PARAM_PATH")
    swept = yaml.safe_load(Path(proposed).read_bytes()) if proposed and overrides else {}
    if clashes := [key for key in map(key_of, overrides) if key in swept]:
        raise BranchFitError(
            f"the sweep chooses {clashes[0]}, and W&B would credit its value with the result: "
            "leave it out of the overrides, or change the sweep file"
        )
    return overrides


@contextmanager
def _status_reported() -> Iterator[None]:
    """An agent exits 0 whatever became of its trial, so `sweep.sbatch` reads the status from a file."""
    try:
        yield
    except BaseException as error:
        if path := os.environ.get("BRANCHFIT_STATUS_FILE"):
            Path(path).write_text(str(error.code if isinstance(error, SystemExit) else 1), encoding="utf-8")
        raise
