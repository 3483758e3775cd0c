"""One trial, whoever chose its settings: in this process, or on the ranks that `slurm/sweep.sbatch` allocated."""

import os
import shlex
import signal
import subprocess
import sys
from collections.abc import Iterable
from pathlib import Path

from branchfit.distributed.placement import launched_ranks
from branchfit.distributed.stop_signal import handling
from branchfit.errors import BranchFitError
from branchfit.run.folder import RunFolder
from branchfit.run.stop import Stop, Stopped
from branchfit.settings.run import Settings
from branchfit.settings.trial import TrialSettings
from branchfit.training.launch import train


def key_of(override: str) -> str:
    return override.partition("=")[0].lstrip("+~")


def last_wins(overrides: Iterable[str]) -> list[str]:
    return list({key_of(override): override for override in overrides}.values())


def sharing_encoder(settings: Settings) -> Settings:
    """Runs on one frozen encoder save only their heads."""
    save = settings.save.model_copy(update={"encoder": not settings.freezes_encoder})
    return settings.model_copy(update={"save": save})


def as_trial(settings: Settings, trial: TrialSettings, out: Path) -> Settings:
    trial = trial.model_copy(update={"pruned_by_sigterm": trial.under_agent and not _launcher(settings)})
    return sharing_encoder(settings).model_copy(update={"trial": trial, "out": str(out), "subfolder": False})


def run_trial(settings: Settings) -> RunFolder:
    """Raises `Stopped` if the trial was pruned or interrupted."""
    folder = RunFolder(settings, {})
    if launcher := _launcher(settings):
        _run_on_ranks(launcher, settings, folder)
    else:
        train(settings)
    return folder


def _launcher(settings: Settings) -> list[str]:
    words = shlex.split(os.environ.get("BRANCHFIT_LAUNCHER", ""))
    # A sweep's own command may have started the ranks already.
    anywhere = settings.trainer.model_copy(update={"devices": "auto", "num_nodes": "auto"})
    return words if words and launched_ranks(anywhere) is None else []


def _run_on_ranks(launcher: list[str], settings: Settings, folder: RunFolder) -> None:
    """The folder tells how the ranks ended, since `srun` gives one status for a failure and for a signal."""
    under_agent = bool(settings.trial and settings.trial.under_agent)
    folder.note_stop(None)
    ranks = subprocess.Popen(
        [*launcher, sys.executable, "-P", "-m", "branchfit.cli._trial", settings.model_dump_json()]
    )
    asked: list[Stop] = []

    def stop(number: int, frame: object) -> None:
        # Slurm signals the ranks itself. An agent does not, and SIGTERM would make srun kill them unsaved.
        asked.append(Stop.PRUNED if under_agent else Stop.TERMINATE)
        if under_agent:
            ranks.send_signal(signal.SIGUSR2)

    with handling([signal.SIGTERM], stop):
        ranks.wait()
    if folder.metrics.is_file():
        return
    if reason := folder.stopped or next(iter(asked), None):
        raise Stopped(reason)
    raise BranchFitError(f"the ranks ended with status {ranks.returncode}: fix the cause above")
