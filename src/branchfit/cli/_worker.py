"""One rank of a run started with `trainer.devices=N`. Its settings arrive on standard input."""

import os
import sys
import threading

from branchfit.cli.mistakes import one_line_errors
from branchfit.settings.run import Settings
from branchfit.training.launch import train
from branchfit.training.stopping import Stopped


def _end_with_parent() -> None:
    """The pipe closes when the parent is killed. An orphan would go on holding the run's folder."""
    os.read(0, 1)
    os._exit(1)


if __name__ == "__main__":
    with one_line_errors():
        settings = Settings.model_validate_json(sys.stdin.buffer.readline())
        threading.Thread(target=_end_with_parent, daemon=True).start()
        try:
            train(settings)
        except Stopped as stopped:
            sys.exit(stopped.reason.exit_code)
