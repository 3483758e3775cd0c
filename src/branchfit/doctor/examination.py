"""Run every check on every rank, each within a deadline, and print one line for each."""

import logging
import os
import signal
import sys
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from typing import TypeVar

import torch

from branchfit.console import log, printable
from branchfit.distributed.placement import launched_ranks, rank_compute, rank_threads
from branchfit.distributed.ranks import Ranks
from branchfit.distributed.stop_signal import handling
from branchfit.doctor import arithmetic, disks, machines, services
from branchfit.doctor.check import Check, Finding, Site, failed, skipped
from branchfit.errors import BranchFitError
from branchfit.features.compute import Compute
from branchfit.settings.run import Settings

T = TypeVar("T")

_NETWORK = "name the network that joins the nodes in GLOO_SOCKET_IFNAME and NCCL_SOCKET_IFNAME"
_DRIVER = "check that PyTorch's build suits the GPU and its driver"
_CHECKS = (
    Check("ranks", machines.ranks, f"start the command on every rank, and {_NETWORK}", True),
    Check("devices", machines.devices, _DRIVER, True),
    Check("precisions", arithmetic.precisions, _DRIVER),
    Check("gradients", arithmetic.gradients, _DRIVER),
    Check("all-reduce", machines.all_reduce, f"{_NETWORK}, and set NCCL_DEBUG=INFO to see more", True),
    Check("out", partial(disks.shared_folder, "out"), "check that the disk is mounted on every node", True),
    Check("cache", partial(disks.shared_folder, "cache"), "check that the disk is mounted on every node", True),
    Check("requeue", services.requeue, "check that this node reaches Slurm's controller", True),
    Check("hub", services.hub, services.HUB_FIX),
    Check("W&B", services.wandb_login, services.WANDB_FIX),
)


def examine(settings: Settings, seconds: float) -> None:
    ranks = launched_ranks(settings.trainer) or Ranks()
    site = Site(settings, ranks, Compute.choose("cpu"), seconds / 2)
    # The check of the devices reports it.
    with suppress(BranchFitError):
        site.compute = rank_compute(settings.trainer, ranks)
    torch.set_num_threads(rank_threads(settings.trainer, ranks) or torch.get_num_threads())
    logging.getLogger("wandb").setLevel(logging.CRITICAL)
    examination = _Examination(site, seconds)
    with handling([signal.SIGUSR1] if os.name == "posix" else [], lambda *_: site.warned.set()):
        failures = [check.name for check in _CHECKS if not examination.passes(check)]
    if failures and examination.reports:
        log.error(f"these checks failed: {', '.join(failures)}. Their lines above name the fixes")
    examination.end(int(bool(failures)))


class _Examination:
    def __init__(self, site: Site, seconds: float) -> None:
        self._site, self._seconds, self._ranks = site, seconds, site.ranks
        self._in_step, self._is_stuck = True, False

    @property
    def reports(self) -> bool:
        """Ranks that have lost each other report for themselves."""
        return self._ranks.is_global_zero or not self._in_step

    def passes(self, check: Check) -> bool:
        findings = {self._ranks.rank: (own := self._finding(check))}
        if self._in_step:
            try:
                # Another rank may be using all of its time.
                findings = dict(enumerate(self._within(2 * self._seconds, lambda: self._ranks.all_gather(own))))
            except Exception:
                self._in_step = False
                findings[self._ranks.rank] = failed(f"another rank stopped answering: see its lines. Here: {own[1]}")
        if self.reports:
            _print(check.name, findings, self._ranks.world_size)
        return all(finding.status != "FAILED" for finding in findings.values())

    def _finding(self, check: Check) -> Finding:
        if check.is_collective and not self._in_step:
            return skipped("it needs all the ranks")
        try:
            return self._within(self._seconds, lambda: check.run(self._site))
        except Exception as error:
            self._in_step &= not (check.is_collective and self._ranks.world_size > 1)
            if isinstance(error, BranchFitError):
                return failed(str(error))
            return failed(f"{' '.join(str(error).split())[:200] or type(error).__name__}: {check.fix}")

    def _within(self, seconds: float, work: Callable[[], T]) -> T:
        """In a thread, since a call into a driver, a disk or a collective cannot be interrupted."""
        result: Future[T] = Future()

        def run() -> None:
            try:
                if (device := self._site.compute.device).type == "cuda":
                    torch.cuda.set_device(device)
                result.set_result(work())
            except Exception as error:
                result.set_exception(error)

        thread = threading.Thread(target=run, daemon=True)
        thread.start()
        deadline = time.monotonic() + seconds
        # Python runs a signal's handler on this thread alone, and does not wake it if another thread took the signal.
        while thread.is_alive() and time.monotonic() < deadline:
            thread.join(0.1)
        if not result.done():
            self._is_stuck = True
            raise TimeoutError(f"no answer within {seconds:g} s")
        return result.result()

    def end(self, status: int) -> None:
        if self._in_step:
            # A launcher ends all the ranks once one exits, and rank 0 may still be printing.
            with suppress(Exception):
                self._within(self._seconds, self._ranks.barrier)
        if self._is_stuck or not self._in_step:
            # An orderly exit would wait for what is stuck.
            os._exit(status)
        sys.exit(status)


def _print(name: str, findings: dict[int, Finding], world_size: int) -> None:
    """Each different failure gets a line. Otherwise the first rank's finding stands for all."""
    failures: dict[Finding, list[int]] = defaultdict(list)
    for rank, finding in findings.items():
        if finding.status == "FAILED":
            failures[finding].append(rank)
    lines = {finding: _naming(ranks, world_size) for finding, ranks in failures.items()}
    for (status, message), where in (lines or {findings[min(findings)]: ""}).items():
        print(printable(f"{status:8}{name:12}{where}{message}"), flush=True)


def _naming(ranks: Sequence[int], world_size: int) -> str:
    if len(ranks) == world_size:
        return ""
    more = f" and {len(ranks) - 8} more" if ranks[8:] else ""
    return f"on rank {', '.join(map(str, ranks[:8]))}{more}, "
