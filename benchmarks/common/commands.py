"""Run a command and measure it, for the benchmarks that treat BranchFiT as its users do."""

import io
import json
import subprocess
import sys
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path
from typing import NamedTuple
from unittest.mock import patch

# A process's peak memory starts at its parent's, so a small one stands between.
_WATCHER = """
import resource, subprocess, sys, time
began = time.perf_counter()
code = subprocess.call(sys.argv[1:], stdout=subprocess.DEVNULL)
usage = resource.getrusage(resource.RUSAGE_CHILDREN)
print(time.perf_counter() - began, usage.ru_utime + usage.ru_stime, usage.ru_maxrss)
sys.exit(code)
"""
_INTERRUPTED = 130


class RunFailedError(Exception):
    """A command failed. The message is what it said."""


class Cost(NamedTuple):
    seconds: float
    cpu_seconds: float
    megabytes: float
    """The peak resident memory."""

    def __str__(self) -> str:
        return f"{self.seconds:.1f} s, {self.cpu_seconds:.1f} CPU s, {self.megabytes:,.0f} MB"


def measure(*command: object) -> Cost:
    """In a process of its own. Linux and macOS only."""
    watched = [sys.executable, "-S", "-c", _WATCHER, *map(str, command)]
    done = subprocess.run(watched, capture_output=True, text=True)
    if done.returncode:
        raise RunFailedError(done.stderr.strip() or f"exit code {done.returncode}")
    seconds, cpu_seconds, peak = map(float, done.stdout.split())
    return Cost(seconds, cpu_seconds, peak / (1e6 if sys.platform == "darwin" else 1e6 / 1024))


def branchfit(*arguments: object) -> Cost:
    return measure(sys.executable, "-m", "branchfit", *arguments)


def branchfit_here(*arguments: object) -> None:
    """In this process, which saves the imports."""
    from branchfit.cli.app import main

    said = io.StringIO()
    words = ["branchfit", *map(str, arguments)]
    try:
        with patch.object(sys, "argv", words), redirect_stdout(said), redirect_stderr(said):
            main()
    except SystemExit as ended:
        if ended.code == _INTERRUPTED:
            raise KeyboardInterrupt from None
        if ended.code:
            raise RunFailedError(said.getvalue().strip()) from None


def metrics_of(run: Path) -> dict[str, float]:
    return json.loads((run / "metrics.json").read_bytes())


def train(out: Path, *overrides: str) -> tuple[dict[str, float], Cost]:
    cost = branchfit("train", f"out={out}", *overrides)
    return metrics_of(out), cost


def cold_cache(scratch: Path) -> str:
    """The setting for a cache that has the usual one's encoders, and no text's states to shorten a timed run."""
    from branchfit.cache import usual_cache_folder

    cache = scratch / "cache"
    cache.mkdir()
    for part in ("encoders", "graphs"):
        kept = usual_cache_folder().resolve() / part
        kept.mkdir(parents=True, exist_ok=True)
        (cache / part).symlink_to(kept)
    return f"cache={cache}"
