"""One rank of a sweep's trial, started by `srun`. Its one argument is its settings."""

import sys

from branchfit.cli.mistakes import one_line_errors
from branchfit.run.stop import Stop, Stopped
from branchfit.settings.run import Settings
from branchfit.training.launch import train

if __name__ == "__main__":
    with one_line_errors():
        try:
            train(Settings.model_validate_json(sys.argv[1]))
        except Stopped as stopped:
            sys.exit(0 if stopped.reason is Stop.PRUNED else stopped.reason.exit_code)
