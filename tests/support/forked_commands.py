"""Many commands, each in a process of its own, for the price of one command's imports."""

import json
import os
import signal
import subprocess
import sys
from contextlib import contextmanager, suppress
from importlib import import_module
from itertools import takewhile

# The commands share one pipe, which stays open, so this line marks the end of what each prints.
_ENDED = "The command has ended.\n"


class Forker:
    def __init__(self, parent):
        self._parent = parent

    def start(self, *arguments):
        """Gives the id of the process."""
        print(json.dumps(list(map(str, arguments))), file=self._parent.stdin, flush=True)
        return int(self._parent.stdout.readline())

    @contextmanager
    def killable(self, *arguments):
        """Gives a function that kills the command, and the lines that it prints. It needs `stderr=PIPE`."""
        process = self.start(*arguments)
        lines = takewhile(lambda line: not line.endswith(_ENDED), self._parent.stderr)

        def kill():
            with suppress(ProcessLookupError):
                os.kill(process, signal.SIGKILL)

        try:
            yield kill, lines
        finally:
            kill()
            # The next command must not find these.
            list(lines)
            self.exit_code()

    def exit_code(self):
        """Waits for the last command."""
        return int(self._parent.stdout.readline())


@contextmanager
def forked_commands(*modules, setup="", **options):
    """Those `modules` are imported once, and then the statements in `setup` are run. `options` are for `Popen`."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-P", __file__, setup, *modules], **pipes, **options) as parent:
        yield Forker(parent)


def _serve():
    from branchfit.cli.app import main

    setup, *modules = sys.argv[1:]
    for name in modules:
        import_module(name)
    exec(setup)
    for line in sys.stdin:
        child = os.fork()
        if not child:
            os.dup2(2, 1)
            sys.argv = ["branchfit", *json.loads(line)]
            main()
        print(child, flush=True)
        code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        print(_ENDED, end="", file=sys.stderr, flush=True)
        print(code, flush=True)


if __name__ == "__main__":
    _serve()
