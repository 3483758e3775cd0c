"""Train modules through their phases."""

from collections.abc import Iterable
from pathlib import Path

import torch

from branchfit.console import log, progress
from branchfit.distributed.stop_signal import StopSignal
from branchfit.errors import BranchFitError
from branchfit.run.outcome import History
from branchfit.run.stop import Stopped
from branchfit.tracking.tracker import Tracker
from branchfit.training.engine.callback import TrainingCallback
from branchfit.training.engine.checkpoints import load_checkpoint
from branchfit.training.engine.module import StageModule


def fit(modules: Iterable[StageModule], checkpoints: Path, stop_signal: StopSignal, tracker: Tracker) -> History:
    """Train each in turn, resuming from `checkpoints`. Raises `Stopped` if the run has to end early."""
    history: History = []
    for module in modules:
        history = _fit(module, checkpoints / module.checkpoint_folder, stop_signal, tracker, history)
    return history


def _fit(
    module: StageModule, checkpoints: Path, stop_signal: StopSignal, tracker: Tracker, earlier: History
) -> History:
    """The steps of this module's history count on from the `earlier` modules'."""
    phases, device = module.phases(), module.context.compute.device
    total = phases[-1].steps.stop
    resumed = load_checkpoint(checkpoints)
    if len(set(module.ranks.all_gather(resumed.step))) > 1:
        raise BranchFitError(f"the ranks see different files in {checkpoints}: set out= to a folder on a shared disk")
    if resumed.step:
        log.info(f"Resuming at step {resumed.step:,} of {total:,}")
        module.load_state_dict(resumed.weights)
        module.load_carried_state(resumed.carried)
        resumed.weights = {}
    tracker.start(earlier + resumed.history)
    first_step = int(earlier[-1]["step"]) + 1 if earlier else 0
    with progress(module.title, total, resumed.step) as advance, stop_signal.listening():
        callback = TrainingCallback(module, total, resumed, checkpoints, stop_signal, tracker.log, advance, first_step)
        if not resumed.step and module.validates:
            callback.record(module.to(device).validation_scores())
        for phase in phases:
            if callback.step < phase.steps.stop:
                module.enter(phase)
                _train_phase(module, callback)
            if callback.stop and callback.step < total:
                raise Stopped(callback.stop)
    module.to(device).eval()
    return earlier + callback.history


def _train_phase(module: StageModule, callback: TrainingCallback) -> None:
    if module.needs_lightning:
        from branchfit.training.engine.lightning import train_under_lightning

        return train_under_lightning(module, callback)
    callback.start_phase(optimizer := module.new_optimizer())
    for batch in module.batches(callback.step):
        module.start_batch(batch, optimizer)
        optimizer.zero_grad()
        with torch.enable_grad():
            loss, reported = module.loss(batch)
        loss.backward()
        module.before_step(optimizer)
        optimizer.step()
        callback.end_batch(batch, reported.detach())
        if callback.stop:
            break
