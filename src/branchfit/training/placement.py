"""Which ranks there are: those that `torchrun` or `srun` started, or those that the settings ask for."""

import os
from collections.abc import Mapping

import torch

from branchfit.errors import BranchFitError
from branchfit.hardware import Compute
from branchfit.settings.run import Settings
from branchfit.settings.trainer import TrainerSettings
from branchfit.training.ranks import Ranks


def launched_ranks(trainer: TrainerSettings, environment: Mapping[str, str] = os.environ) -> Ranks | None:
    """This process's place, if a launcher gave it one."""
    if "RANK" in environment and "WORLD_SIZE" in environment:
        size, launcher = int(environment["WORLD_SIZE"]), "the launcher"
        per_node = int(environment.get("LOCAL_WORLD_SIZE", size))
        ranks = Ranks(int(environment["RANK"]), size, int(environment.get("LOCAL_RANK", 0)), per_node)
    # A shell opened by srun or salloc is a step too, but its user starts the processes.
    elif "SLURM_STEP_NUM_TASKS" in environment and "SLURM_PTY_PORT" not in environment:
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
    for key, found, unit in (("devices", per_node, "tasks a node"), ("num_nodes", -(-size // per_node), "nodes")):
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
    compute = Compute.choose(trainer.accelerator, trainer.precision)
    if compute.device.type != "cuda":
        return compute
    if isinstance(trainer.devices, tuple):
        index = trainer.devices[ranks.local_rank]
    else:
        # With --gpus-per-task, Slurm shows each task only its own GPU.
        bound = torch.cuda.device_count() == 1 and "SLURM_STEP_NUM_TASKS" in os.environ
        index = 0 if bound else ranks.local_rank
    return Compute.choose(f"cuda:{index}", trainer.precision)


def _devices_asked(trainer: TrainerSettings) -> int | str:
    return len(trainer.devices) if isinstance(trainer.devices, tuple) else trainer.devices
