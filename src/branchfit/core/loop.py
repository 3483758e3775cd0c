"""The plain loop that `fit` trains in: one process, and no checkpoints."""

import math
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager

import torch
from torch import Tensor

from branchfit.console import Progress
from branchfit.core.context import Context
from branchfit.core.steps import Steps
from branchfit.errors import BranchFitError
from branchfit.nn.randomness import drawing_from, global_generators_kept
from branchfit.run.outcome import History

_POINTS_OF_A_CURVE = 100


def take_steps(stages: Iterable[Steps], progress: Progress) -> History:
    """Train each in turn. Gives the losses and rates, with the steps counted on from one to the next."""
    history: History = []
    for steps in stages:
        first_step = int(history[-1]["step"]) + 1 if history else 0
        total = steps.phases()[-1].steps.stop
        interval = max(1, total // _POINTS_OF_A_CURVE)
        losses = []
        note = ""
        with progress(steps.title, total) as advance, _randomness(steps.context), torch.enable_grad():
            for done, loss in enumerate(_step_losses(steps), 1):
                losses.append(loss)
                if done % interval == 0 or done == total:
                    mean_loss = _finite_mean(losses)
                    position = {"step": first_step + done, "epoch": done / steps.steps_per_epoch}
                    history.append(position | steps.describe_loss(mean_loss) | steps.describe_rates(done - 1))
                    losses = []
                    note = f"loss {mean_loss:.3f}"
                advance(1, note)
        _finite_mean([weight.detach().abs().mean() for weight in steps.parameters() if weight.requires_grad])
    return history


def _step_losses(steps: Steps) -> Iterator[Tensor]:
    compute = steps.context.compute
    steps.to(compute.device)
    for phase in steps.phases():
        steps.enter(phase)
        optimizer = steps.new_optimizer()
        scaler = torch.amp.GradScaler(compute.device.type, enabled=compute.precision == "fp16")
        for batch in steps.batches(phase.steps.start):
            steps.start_batch(batch, optimizer)
            optimizer.zero_grad()
            with compute.autocast():
                loss, reported = steps.loss(batch)
            scaler.scale(loss).backward()
            scaler.unscale_(optimizer)
            steps.before_step()
            scaler.step(optimizer)
            scaler.update()
            yield reported.detach()


def _randomness(context: Context) -> AbstractContextManager[None]:
    """An encoder's dropout and recomputed activations know only torch's global generator, so those fits take turns."""
    settings = context.settings
    if settings.caches_states and settings.trainer.accumulate_grad_batches == 1:
        return drawing_from(torch.Generator(context.compute.device))
    return global_generators_kept(context.compute.device)


def _finite_mean(values: list[Tensor]) -> float:
    mean = torch.stack(values).mean().item()
    if not math.isfinite(mean):
        raise BranchFitError("the loss is not finite: lower schedule.lr, or set trainer.precision=32-true")
    return mean
