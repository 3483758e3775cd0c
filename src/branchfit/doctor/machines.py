"""Checks of the ranks, their devices and the network between them."""

import os
import socket
import time
from importlib.metadata import version

import torch
from torch import distributed

from branchfit.distributed.placement import hidden_gpus, rank_compute
from branchfit.distributed.process_group import connect
from branchfit.doctor.check import Finding, Site, failed, passed, skipped
from branchfit.errors import BranchFitError

_NUMBERS, _ROUNDS = 8_000_000, 3


def ranks(site: Site) -> Finding:
    if (size := site.ranks.world_size) == 1:
        return passed("one process. To check several, start this command with srun or torchrun")
    connect(site.ranks, site.compute.device)
    software = f"branchfit {version('branchfit')} with torch {torch.__version__}"
    if len(found := set(site.ranks.all_gather(software))) > 1:
        return failed(f"the ranks run {' and '.join(sorted(found))}: give every node the same environment")
    nodes = set(site.ranks.all_gather(os.environ.get("SLURMD_NODENAME", socket.gethostname())))
    return passed(f"{size} ranks on {len(nodes)} node(s), each running {software}")


def devices(site: Site) -> Finding:
    device = site.compute.device
    gpu = torch.cuda.get_device_properties(device) if device.type == "cuda" else None
    gpus = [own for own in site.ranks.all_gather(gpu and str(gpu.uuid)) if own]
    try:
        rank_compute(site.settings.trainer, site.ranks)
    except BranchFitError as error:
        return failed(str(error))
    if gpu is None:
        if site.settings.trainer.accelerator == "auto" and (gpus or int(os.environ.get("SLURM_GPUS_ON_NODE", 0))):
            fix = "check the driver with nvidia-smi" if torch.version.cuda else "install a CUDA build of torch"
            return failed(f"the job has GPUs, and PyTorch sees none: {fix}")
        return passed(f"{device}, with {torch.get_num_threads()} thread(s) a rank")
    if len(set(gpus)) < len(gpus):
        return failed(f"{len(gpus)} ranks share {len(set(gpus))} GPU(s): start one task for each GPU")
    if trouble := hidden_gpus(site.ranks, device):
        return failed(trouble)
    return passed(f"{gpu.name}, with {gpu.total_memory / 1e9:.0f} GB, under CUDA {torch.version.cuda}")


def all_reduce(site: Site) -> Finding:
    if (size := site.ranks.world_size) == 1:
        return skipped("there is one rank")
    seconds, is_right = [], True
    for _ in range(_ROUNDS):
        values = torch.full([_NUMBERS], site.ranks.rank + 1.0, device=site.compute.device)
        site.ranks.barrier()
        started = time.perf_counter()
        distributed.all_reduce(values)
        # Reading a value waits for a GPU.
        values[-1].item()
        seconds.append(time.perf_counter() - started)
        is_right &= bool((values == size * (size + 1) / 2).all())
    if not is_right:
        return failed("the sum is wrong: try NCCL_P2P_DISABLE=1, and tell the cluster's administrators")
    # A ring moves each number this many times over the slowest link.
    bandwidth = 2 * (size - 1) / size * values.nbytes / min(seconds)
    return passed(f"{values.nbytes / 1e6:.0f} MB in {1000 * min(seconds):.0f} ms, which is {bandwidth / 1e9:.2g} GB/s")
