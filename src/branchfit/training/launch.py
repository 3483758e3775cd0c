"""Start a run's ranks, or join the ones that a launcher started."""

import logging
import os
import signal
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

import torch
from lightning_fabric.plugins.environments.lightning import find_free_network_port
from lightning_fabric.plugins.environments.slurm import SLURMEnvironment
from torch import distributed

from branchfit.console import log
from branchfit.errors import BranchFitError
from branchfit.settings.run import Settings
from branchfit.training.module import Context
from branchfit.training.placement import check_batch, launched_ranks, rank_compute, ranks_to_start
from branchfit.training.ranks import Ranks
from branchfit.training.run_folder import RunFolder
from branchfit.training.runner import Run
from branchfit.training.stopping import SIGNALS, STOPS_BY_EXIT_CODE, Stop, Stopped, StopWatch

# Ranks wait for each other through tokenising and scoring. A rank that dies closes its sockets, which
# fails the others at once.
_PATIENCE = timedelta(hours=12)


def train(settings: Settings) -> RunFolder | None:
    """Run a stage to its end. Rank 0 gets the folder. Raises `Stopped` if the run saved and ended early."""
    ranks = launched_ranks(settings.trainer)
    count = ranks.size if ranks else ranks_to_start(settings)
    check_batch(settings, count)
    if ranks is None and count > 1:
        return _start_ranks(settings, count)
    ranks = ranks or Ranks()
    context = Context(settings, ranks, rank_compute(settings.trainer, ranks))
    if not ranks.leads:
        log.setLevel(logging.ERROR)
    _set_threads(context)
    watch = StopWatch(ranks, settings.trainer.max_time)
    with watch.listening(Stop.REQUEUE), _process_group(context):
        run = Run(context)
        try:
            run.complete(watch)
        except Stopped as stopped:
            log.info(f"Stopped and saved in {run.folder.path}. Run the same command again to resume")
            if stopped.reason is Stop.REQUEUE and ranks.leads:
                _requeue()
            ranks.wait()
            raise
    return run.folder if ranks.leads else None


def prepare(settings: Settings) -> Run:
    run = Run(Context(settings, Ranks(), rank_compute(settings.trainer, Ranks())))
    if not run.folder.finished:
        run.prepare()
    return run


def _set_threads(context: Context) -> None:
    threads = context.settings.trainer.threads
    if threads is None and context.ranks.per_node > 1 and "OMP_NUM_THREADS" not in os.environ:
        threads = int(os.environ.get("SLURM_CPUS_PER_TASK", 0)) or torch.get_num_threads() // context.ranks.per_node
    if threads is not None:
        torch.set_num_threads(max(1, threads))


@contextmanager
def _process_group(context: Context) -> Iterator[None]:
    ranks, device = context.ranks, context.compute.device
    if device.type == "cuda":
        torch.cuda.set_device(device)
    if ranks.size == 1:
        yield
        return
    if "SLURM_STEP_NODELIST" in os.environ:
        first_node = SLURMEnvironment.resolve_root_node_address(os.environ["SLURM_STEP_NODELIST"])
        os.environ.setdefault("MASTER_ADDR", first_node)
        # Jobs and steps that share a node need different ports, below those that Linux hands out itself.
        offset = int(os.environ["SLURM_JOB_ID"]) * 16 + int(os.environ["SLURM_STEP_ID"])
        os.environ.setdefault("MASTER_PORT", str(20_000 + offset % 12_000))
    # Flags and scores stay on the CPU, so that agreeing on them never stalls a GPU.
    backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" and distributed.is_nccl_available() else "gloo"
    distributed.init_process_group(backend, rank=ranks.rank, world_size=ranks.size, timeout=_PATIENCE)
    yield
    distributed.destroy_process_group()


def _requeue() -> None:
    if job := os.environ.get("SLURM_JOB_ID"):
        if task := os.environ.get("SLURM_ARRAY_TASK_ID"):
            job = f"{os.environ['SLURM_ARRAY_JOB_ID']}_{task}"
        answer = subprocess.run(["scontrol", "requeue", job], capture_output=True, text=True, check=False)
        if answer.returncode:
            log.warning(f"Slurm did not requeue job {job} ({answer.stderr.strip()}): submit it again to resume")


def _start_ranks(settings: Settings, count: int) -> RunFolder:
    """Lightning would run `sys.argv` again for each rank, and so repeat a sweep or a user's script."""
    rank_compute(settings.trainer, Ranks(count - 1, count, count - 1, count))
    folder = prepare(settings).folder
    if folder.finished:
        return folder
    shared = {
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": find_free_network_port(),
        "WORLD_SIZE": count,
        "LOCAL_WORLD_SIZE": count,
    }
    workers: list[subprocess.Popen[bytes]] = []

    def forward(number: int, frame: object) -> None:
        for worker in workers:
            worker.send_signal(number)

    # The terminal sends Ctrl-C to every rank itself, and Windows cannot pass it on.
    handlers = {n: signal.signal(n, forward if os.name == "posix" else lambda *_: None) for n in SIGNALS}
    try:
        for rank in range(count):
            environment = os.environ | {k: str(v) for k, v in (shared | {"RANK": rank, "LOCAL_RANK": rank}).items()}
            command = [sys.executable, "-P", "-m", "branchfit.cli._worker"]
            workers.append(worker := subprocess.Popen(command, stdin=subprocess.PIPE, env=environment))
            assert worker.stdin is not None
            worker.stdin.write(settings.model_dump_json().encode() + b"\n")
            worker.stdin.flush()
        status = _first_failure(workers)
    finally:
        for worker in workers:
            worker.kill()
            worker.communicate()
        for number, handler in handlers.items():
            signal.signal(number, handler)
    if status in STOPS_BY_EXIT_CODE:
        raise Stopped(STOPS_BY_EXIT_CODE[status])
    if status:
        raise BranchFitError(f"a rank ended with status {status}: mend the cause above, and run the command again")
    return folder


def _first_failure(workers: list[subprocess.Popen[bytes]]) -> int:
    while True:
        statuses = [worker.poll() for worker in workers]
        failed = [status for status in statuses if status and status not in STOPS_BY_EXIT_CODE]
        if failed or None not in statuses:
            return failed[0] if failed else statuses[0] or 0
        time.sleep(0.05)
