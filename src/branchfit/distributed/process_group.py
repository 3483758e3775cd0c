"""Connect the ranks, and keep the failure of one from becoming a page of errors from all."""

import atexit
import os
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

import torch
from torch import distributed

from branchfit.distributed.ranks import Ranks
from branchfit.errors import BranchFitError
from branchfit.run.stop import Stopped

# The others wait while rank 0 tokenises. A rank that dies closes its sockets, which fails them at once.
_PATIENCE = timedelta(hours=12)
_SECONDS_FOR_RANK_0_TO_REPORT = 5
_PEER_IS_GONE = re.compile(r"gloo/transport/.*(by peer|Broken pipe)")


@contextmanager
def process_group(ranks: Ranks, device: torch.device) -> Iterator[None]:
    """The group outlives the run: a second one on the same port would read the first's addresses."""
    if device.type == "cuda":
        torch.cuda.set_device(device)
    if ranks.world_size > 1 and not distributed.is_initialized():
        connect(ranks, device)
    try:
        yield
    except Stopped:
        raise
    except BaseException as error:
        # Closing the group in good order would wait for ranks that are stuck in a collective.
        atexit.unregister(_disconnect)
        if isinstance(error, RuntimeError) and _PEER_IS_GONE.search(str(error)):
            raise BranchFitError(
                f"rank {ranks.rank} lost another rank: fix the cause above, and run the command again to resume"
            ) from None
        raise


@contextmanager
def reported_once() -> Iterator[None]:
    """Most mistakes strike every rank. If rank 0 exits first, the launcher ends the rest before they repeat it."""
    try:
        yield
    except BranchFitError:
        if os.environ.get("RANK", os.environ.get("SLURM_PROCID", "0")) != "0":
            time.sleep(_SECONDS_FOR_RANK_0_TO_REPORT)
        raise


def backend_for(device: torch.device) -> str:
    # Scores and objects stay on the CPU.
    return "cpu:gloo,cuda:nccl" if device.type == "cuda" and distributed.is_nccl_available() else "gloo"


def connect(ranks: Ranks, device: torch.device) -> None:
    # On Windows, this import also sets a variable that the rendezvous needs.
    from lightning_fabric.plugins.environments.slurm import SLURMEnvironment

    if "SLURM_STEP_NODELIST" in os.environ:
        first_node = SLURMEnvironment.resolve_root_node_address(os.environ["SLURM_STEP_NODELIST"])
        os.environ.setdefault("MASTER_ADDR", first_node)
        # Jobs and steps that share a node need different ports, below those that Linux hands out itself.
        offset = int(os.environ["SLURM_JOB_ID"]) * 16 + int(os.environ["SLURM_STEP_ID"])
        os.environ.setdefault("MASTER_PORT", str(20_000 + offset % 12_000))
    if not {"MASTER_ADDR", "MASTER_PORT"} <= os.environ.keys():
        raise BranchFitError("WORLD_SIZE is set, but not MASTER_ADDR and MASTER_PORT: set them, or use torchrun")
    distributed.init_process_group(backend_for(device), rank=ranks.rank, world_size=ranks.world_size, timeout=_PATIENCE)
    atexit.register(_disconnect)


def _disconnect() -> None:
    if distributed.is_initialized():
        distributed.destroy_process_group()
