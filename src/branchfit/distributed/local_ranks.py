"""The ranks of `trainer.devices=N`, as children of this process.

Lightning would run `sys.argv` again for each rank, and so repeat a sweep or a user's script.
"""

import json
import logging
import os
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager

from branchfit.console import log
from branchfit.distributed.stop_signal import SIGNALS, handling
from branchfit.errors import BranchFitError
from branchfit.run.stop import STOPS_BY_EXIT_CODE, Stopped
from branchfit.settings.run import Settings


@contextmanager
def messages_said() -> Iterator[list[str]]:
    said: list[str] = []

    def note(record: logging.LogRecord) -> bool:
        said.append(record.getMessage())
        return True

    log.addFilter(note)
    try:
        yield said
    finally:
        log.removeFilter(note)


def run_local_ranks(settings: Settings, count: int, said: list[str]) -> None:
    """The ranks do not repeat the messages in `said`. Raises `Stopped` if they ended early on a signal or the time."""
    from lightning_fabric.plugins.environments.lightning import find_free_network_port

    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": find_free_network_port()}
    shared |= {"WORLD_SIZE": count, "LOCAL_WORLD_SIZE": count}
    brief = json.dumps({"settings": settings.model_dump_json(), "said": said}).encode() + b"\n"
    workers: list[subprocess.Popen[bytes]] = []
    received: list[int] = []

    def forward(number: int, frame: object) -> None:
        received.append(number)
        # Windows cannot pass a signal on, and its terminal sends Ctrl-C to every rank itself.
        for worker in workers if os.name == "posix" else ():
            worker.send_signal(number)

    with handling(SIGNALS, forward):
        try:
            for rank in range(count):
                own = {key: str(value) for key, value in (shared | {"RANK": rank, "LOCAL_RANK": rank}).items()}
                command = [sys.executable, "-P", "-m", "branchfit.cli._worker"]
                workers.append(worker := subprocess.Popen(command, stdin=subprocess.PIPE, env=os.environ | own))
                assert worker.stdin is not None
                worker.stdin.write(brief)
                worker.stdin.flush()
            rank, status = _first_failure(workers)
        finally:
            for worker in workers:
                worker.kill()
                worker.communicate()
    # Before and after training there is nothing to save, so a signal ends a rank outright.
    if reason := SIGNALS[-status] if -status in received else STOPS_BY_EXIT_CODE.get(status):
        raise Stopped(reason)
    if status < 0:
        raise BranchFitError(
            f"rank {rank} was killed by signal {-status}: check the machine's memory, and run the command again"
        )
    if status:
        raise BranchFitError(f"rank {rank} failed: fix the cause above, and run the command again")


def _first_failure(workers: list[subprocess.Popen[bytes]]) -> tuple[int, int]:
    """The rank that failed and its status, or else rank 0's once all have ended."""
    while True:
        statuses = [worker.poll() for worker in workers]
        failed = [(status, rank) for rank, status in enumerate(statuses) if status and status not in STOPS_BY_EXIT_CODE]
        if failed:
            # A rank that was killed is the cause of the others' errors.
            status, rank = min(failed)
            return rank, status
        if None not in statuses:
            return 0, statuses[0] or 0
        time.sleep(0.05)
