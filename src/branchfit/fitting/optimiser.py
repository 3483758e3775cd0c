"""AdamW over layer groups, and what each step sets: its rates, its momentum and its seed."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import nn
from torch.optim import AdamW

from branchfit.fitting.phases import SHAPES, Phase
from branchfit.fitting.schedule import ScheduleSpec

_BETA_2 = 0.99


def adamw(groups: Sequence[Sequence[nn.Parameter]], schedule: ScheduleSpec, fused: bool = True) -> AdamW:
    """`groups` are those that train, from the lowest to the top. Only matrices decay."""
    split = [
        {"params": chosen, "depth": depth, "weight_decay": schedule.weight_decay if decays else 0.0}
        for depth, group in enumerate(reversed(groups))
        for decays in (True, False)
        if (chosen := [parameter for parameter in group if (parameter.dim() > 1) == decays])
    ]
    return AdamW(split, betas=(0.9, _BETA_2), fused=fused)


def group_rates(schedule: ScheduleSpec, phase: Phase, step: int) -> list[float]:
    """Each training group's rate, from the top."""
    top = phase.peak_rate * SHAPES[schedule.shape](phase.progress(step))[0]
    return [top / schedule.lr_decay**depth for depth in range(phase.groups)]


def set_rates(
    optimiser: torch.optim.Optimizer, rates: Sequence[float], schedule: ScheduleSpec, phase: Phase, step: int
) -> None:
    momentum = SHAPES[schedule.shape](phase.progress(step))[1]
    for group in optimiser.param_groups:
        group["lr"], group["betas"] = rates[group["depth"]], (momentum, _BETA_2)


def clip_gradients(module: nn.Module, schedule: ScheduleSpec) -> None:
    if schedule.clip:
        nn.utils.clip_grad_norm_(module.parameters(), schedule.clip)


def step_seed(seed: int, step: int, rank: int | None, micro_batch: int = 0) -> int:
    """Seeding by step leaves no random state to save or restore. No `rank` is for what all ranks draw alike."""
    stream = 0 if rank is None else rank + 1
    return int(np.random.SeedSequence([seed, step, micro_batch, stream]).generate_state(1)[0])
