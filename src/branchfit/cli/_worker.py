"""One rank of a run started with `trainer.devices=N`. Its settings arrive on standard input."""

import json
import os
import signal
import sys
import threading

from branchfit.cli.mistakes import one_line_errors
from branchfit.console import log


def _end_with_parent() -> None:
    """The pipe closes when the parent is killed. An orphan would go on holding the run's folder."""
    os.read(0, 1)
    os._exit(1)


def main() -> None:
    # Ctrl-C comes twice, from the terminal and from the parent, and a second KeyboardInterrupt prints a trace.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    brief = json.loads(sys.stdin.buffer.readline())
    threading.Thread(target=_end_with_parent, daemon=True).start()
    log.addFilter(lambda record: record.getMessage() not in brief["said"])

    from branchfit.run.stop import Stopped
    from branchfit.settings.run import Settings
    from branchfit.training.launch import train

    try:
        train(Settings.model_validate_json(brief["settings"]))
    except Stopped as stopped:
        sys.exit(stopped.reason.exit_code)


if __name__ == "__main__":
    with one_line_errors():
        main()
