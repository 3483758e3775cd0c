"""One rank of a run started with `trainer.devices=N`. Its settings arrive on standard input."""

import json
import os
import signal
import sys
import threading

from branchfit.cli.mistakes import one_line_errors
from branchfit.console import log


def _end_with_parent(pipe: int) -> None:
    """The pipe closes when the parent is killed. An orphan would go on holding the run's folder."""
    os.read(pipe, 1)
    os._exit(1)


def main() -> None:
    # Ctrl-C comes twice, from the terminal and from the parent, and a second KeyboardInterrupt prints a trace.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    brief = json.loads(sys.stdin.buffer.readline())
    # On Windows, loading a library such as numpy's hangs while a thread waits on standard input (numpy/numpy#24290).
    pipe = os.dup(0)
    with open(os.devnull, "rb") as nothing:
        os.dup2(nothing.fileno(), 0)
    threading.Thread(target=_end_with_parent, args=[pipe], daemon=True).start()
    log.addFilter(lambda record: record.getMessage() not in brief["said"])

    from branchfit.settings.run import Settings
    from branchfit.training.launch import train

    train(Settings.model_validate_json(brief["settings"]))


if __name__ == "__main__":
    with one_line_errors():
        main()
