"""Run a command and measure it, for the benchmarks that treat BranchFiT as its users do."""

import json
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

# A process's peak memory starts at its parent's, so a small one stands between.
_WATCHER = """
import resource, subprocess, sys, time
began = time.perf_counter()
code = subprocess.call(sys.argv[1:], stdout=subprocess.DEVNULL)
print(time.perf_counter() - began, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
sys.exit(code)
"""


class Cost(NamedTuple):
    seconds: float
    megabytes: float
    """The peak resident memory."""


def branchfit(*arguments: object, standard_input: str | None = None) -> Cost:
    return measure(sys.executable, "-m", "branchfit", *arguments, standard_input=standard_input)


def measure(*command: object, standard_input: str | None = None) -> Cost:
    """Linux and macOS only."""
    watched = [sys.executable, "-S", "-c", _WATCHER, *map(str, command)]
    done = subprocess.run(watched, input=standard_input, capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    seconds, peak = map(float, done.stdout.split())
    return Cost(seconds, peak / (1e6 if sys.platform == "darwin" else 1e6 / 1024))


def train(out: Path, *overrides: str) -> tuple[dict[str, float], Cost]:
    cost = branchfit("train", f"out={out}", *overrides)
    return json.loads((out / "metrics.json").read_bytes()), cost
