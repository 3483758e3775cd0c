"""The end of a training command: its summary, or its exit code."""

import os
import sys
from collections.abc import Callable

from branchfit.reports.summary import print_summary
from branchfit.run.folder import RunFolder
from branchfit.run.stop import Stop, Stopped
from branchfit.settings.run import Settings


def run_and_summarise(run: Callable[[Settings], RunFolder | None], settings: Settings) -> None:
    try:
        folder = run(settings)
    except Stopped as stopped:
        # Stopping on time is what was asked for, but under Slurm an exit of 0 would release the next stage.
        if stopped.reason is not Stop.TIME_LIMIT or "SLURM_JOB_ID" in os.environ:
            sys.exit(stopped.reason.exit_code)
        return
    if folder:
        print_summary(settings, folder)
