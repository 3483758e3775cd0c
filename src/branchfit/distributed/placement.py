"""Which ranks there are: those that `torchrun` or `srun` started, or those that the settings ask for."""

import os
from collections.abc import Mapping

import torch

from branchfit.console import log
from branchfit.distributed.ranks import Ranks
from branchfit.errors import BranchFitError
from branchfit.features.compute import Compute
from branchfit.settings.run import Settings
from branchfit.settings.trainer import TrainerSettings


def launched_ranks(trainer: TrainerSettings, environment: Mapping[str, str] = os.environ) -> Ranks | None:
    """This process's place, if a launcher gave it one."""
    if "RANK" in environment and "WORLD_SIZE" in environment:
        size, launcher = int(environment["WORLD_SIZE"]), "the launcher"
        per_node = int(environment.get("LOCAL_WORLD_SIZE", size))
        ranks = Ranks(int(environment["RANK"]), size, int(environment.get("LOCAL_RANK", 0)), per_node)
    elif "SLURM_STEP_NUM_TASKS" in environment and not _in_slurm_shell(environment):
        size, launcher = int(environment["SLURM_STEP_NUM_TASKS"]), "Slurm"
        per_node = -(-size // int(environment["SLURM_STEP_NUM_NODES"]))
        ranks = Ranks(int(environment["SLURM_PROCID"]), size, int(environment["SLURM_LOCALID"]), per_node)
    else:
        if trainer.num_nodes not in ("auto", 1):
            raise BranchFitError(
                f"trainer.num_nodes={trainer.num_nodes} needs a launcher: start it with srun or torchrun"
            )
        return None
    asked = {"devices": _devices_asked(trainer), "num_nodes": trainer.num_nodes}
    for key, found, unit in (("devices", per_node, "task(s) a node"), ("num_nodes", -(-size // per_node), "node(s)")):
        if asked[key] not in ("auto", found):
            raise BranchFitError(
                f"trainer.{key} is {asked[key]}, but {launcher} started {found} {unit}: "
                f"make them equal, or leave trainer.{key} out"
            )
    return ranks


def ranks_to_start(settings: Settings) -> int:
    asked = _devices_asked(settings.trainer)
    if isinstance(asked, int):
        return asked
    # A classifier's step is too small to gain from several GPUs.
    on_gpus = Compute.choose(settings.trainer.accelerator).device.type == "cuda"
    return torch.cuda.device_count() if on_gpus and settings.trains_language_model else 1


def check_batch(settings: Settings, ranks: int) -> None:
    parts = settings.trainer.accumulate_grad_batches if settings.trains_language_model else 1
    if settings.schedule.batch_size < ranks * parts:
        accumulated = f" with {parts} accumulated batches each" if parts > 1 else ""
        raise BranchFitError(
            f"schedule.batch_size={settings.schedule.batch_size} is the total over all ranks, and too small for "
            f"{ranks} ranks{accumulated}: raise it to at least {ranks * parts}"
        )


def rank_compute(trainer: TrainerSettings, ranks: Ranks) -> Compute:
    accelerator: str = trainer.accelerator
    if isinstance(trainer.devices, tuple) and accelerator in ("gpu", "cuda"):
        # GPU 0 may be one that cannot be used, and is not among those named.
        accelerator = f"cuda:{min(trainer.devices)}"
    compute = Compute.choose(accelerator, trainer.precision)
    if compute.device.type != "cuda":
        return compute
    if isinstance(trainer.devices, tuple):
        index = trainer.devices[ranks.local_rank]
    elif ranks.per_node == 1:
        index = compute.device.index or 0
    else:
        # With --gpus-per-task, Slurm shows each task only its own GPU.
        bound = torch.cuda.device_count() == 1 and "SLURM_STEP_NUM_TASKS" in os.environ
        index = 0 if bound else ranks.local_rank
    if index >= torch.cuda.device_count():
        raise BranchFitError(
            f"rank {ranks.rank} needs GPU {index}, counted from 0, and this node has {torch.cuda.device_count()}: "
            "lower trainer.devices, or the tasks a node"
        )
    return Compute.choose(f"cuda:{index}", trainer.precision)


def rank_threads(trainer: TrainerSettings, ranks: Ranks, environment: Mapping[str, str] = os.environ) -> int | None:
    """None leaves PyTorch's own choice."""
    if trainer.threads or "OMP_NUM_THREADS" in environment:
        return trainer.threads
    cpus = int(environment.get("SLURM_CPUS_PER_TASK", 0))
    if cpus and "RANK" not in environment:
        return cpus
    # These ranks share one task's CPUs.
    return max(1, (cpus or torch.get_num_threads()) // ranks.per_node) if ranks.per_node > 1 else None


def check_own_gpus(ranks: Ranks, device: torch.device) -> None:
    """Under Slurm every rank may call its GPU number 0, so only the GPUs' own ids tell."""
    if device.type == "cuda" and ranks.world_size > 1:
        gpus = set(ranks.all_gather(str(torch.cuda.get_device_properties(device).uuid)))
        if len(gpus) < ranks.world_size:
            raise BranchFitError(f"{ranks.world_size} ranks share {len(gpus)} GPU(s): start one task for each GPU")


def hidden_gpus(ranks: Ranks, device: torch.device) -> str | None:
    """NCCL reaches a node's other GPUs directly, which Slurm's binding can forbid (NVIDIA/nccl#1066)."""
    if device.type == "cuda" and ranks.per_node > 1 and torch.cuda.device_count() == 1:
        return (
            "each rank sees only one GPU, as under --gpus-per-task, and NCCL then often fails with "
            '"invalid device ordinal": ask for --gres=gpu:N and --ntasks-per-node=N instead'
        )
    return None


def warn_if_idle(settings: Settings, ranks: Ranks, device: torch.device) -> None:
    """Name the part of a Slurm job's allocation that the run does not use."""
    nodes, gpus = int(os.environ.get("SLURM_JOB_NUM_NODES", 1)), torch.cuda.device_count()
    in_step = "SLURM_STEP_NUM_TASKS" in os.environ
    if not in_step and nodes > 1 and ranks.world_size == ranks.per_node:
        log.warning(f"the job has {nodes} nodes, and the run uses one: put srun before the command")
    could_use_all = device.type == "cuda" and settings.trains_language_model and settings.trainer.devices == "auto"
    if in_step and could_use_all and gpus > ranks.per_node:
        log.warning(f"a node has {gpus} GPUs, and the run uses {ranks.per_node}: start one task for each GPU")


def _in_slurm_shell(environment: Mapping[str, str]) -> bool:
    """A shell that srun opens is a step too, but its user starts the processes."""
    if "SLURM_PTY_PORT" not in environment:
        return False
    # Jobs and steps started from that shell inherit its variables, but not its terminal.
    try:
        with open("/dev/tty", "rb"):
            return True
    except OSError:
        return False


def _devices_asked(trainer: TrainerSettings) -> int | str:
    return len(trainer.devices) if isinstance(trainer.devices, tuple) else trainer.devices
