"""Commands that serve on loopback, as a person starts and stops them."""

import signal
import subprocess
from contextlib import contextmanager

from support.slurm_cluster import wait_until


@contextmanager
def listening(command, port, log, **options):
    """Runs a command that serves, and then stops it as Ctrl+C does."""
    with (
        log.open("w") as output,
        subprocess.Popen(
            ["bash", "-c", f"exec {command.strip()} --port {port}"], stdout=output, stderr=output, **options
        ) as server,
    ):
        try:
            wait_until(lambda: server.poll() is not None or f":{port}" in log.read_text("utf-8"), explain=log.read_text)
            assert server.poll() is None, log.read_text("utf-8")
            yield log.read_text("utf-8")
        finally:
            server.send_signal(signal.SIGINT)
