"""Run a command and measure it, for the benchmarks that treat BranchFiT as its users do."""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple


class Cost(NamedTuple):
    seconds: float
    megabytes: float
    """The peak resident memory."""


def branchfit(*arguments: object) -> Cost:
    """Linux and macOS only."""
    with tempfile.TemporaryFile() as messages:
        began = time.perf_counter()
        command = [sys.executable, "-m", "branchfit", *map(str, arguments)]
        process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=messages)
        _, status, usage = os.wait4(process.pid, 0)
        seconds, process.returncode = time.perf_counter() - began, os.waitstatus_to_exitcode(status)
        if process.returncode:
            messages.seek(0)
            sys.exit(messages.read().decode())
    return Cost(seconds, usage.ru_maxrss / (1e6 if sys.platform == "darwin" else 1e6 / 1024))


def train(out: Path, *overrides: str) -> tuple[dict[str, float], Cost]:
    cost = branchfit("train", f"out={out}", *overrides)
    return json.loads((out / "metrics.json").read_bytes()), cost
