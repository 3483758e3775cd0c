"""A command in a process of its own."""

import subprocess
import time


class RunFailedError(Exception):
    """One system failed on one cell. The others go on."""


def seconds_of(*command: object) -> float:
    began = time.perf_counter()
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True)
    if done.returncode:
        raise RunFailedError(done.stderr.strip() or f"exit code {done.returncode}")
    return time.perf_counter() - began
