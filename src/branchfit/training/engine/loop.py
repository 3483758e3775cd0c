"""Train modules through their phases, with one Lightning `fit` for each."""

import logging
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from lightning_fabric.plugins.environments.lightning import LightningEnvironment
from lightning_fabric.utilities.warnings import PossibleUserWarning
from pytorch_lightning import Trainer
from pytorch_lightning.strategies import DDPStrategy

from branchfit.console import log, progress
from branchfit.distributed.ranks import Ranks
from branchfit.distributed.stop_signal import StopSignal
from branchfit.errors import BranchFitError
from branchfit.run.outcome import History
from branchfit.run.stop import Stopped
from branchfit.tracking.tracker import Tracker
from branchfit.training.engine.callback import TrainingCallback
from branchfit.training.engine.checkpoints import load_checkpoint
from branchfit.training.engine.module import StageModule

_LIGHTNING_PRECISIONS: dict[str, Any] = {"fp32": "32-true", "int8": "32-true", "bf16": "bf16-mixed", "fp16": "16-mixed"}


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
    for name in ("pytorch_lightning", "lightning_fabric"):
        logging.getLogger(name).setLevel(logging.ERROR)
    with progress(module.title, total, resumed.step) as advance, warnings.catch_warnings(), stop_signal.listening():
        # Lightning's advice is for the author of a module, and users can do nothing about it.
        warnings.filterwarnings("ignore", category=PossibleUserWarning)
        warnings.filterwarnings("ignore", module="pytorch_lightning")
        callback = TrainingCallback(module, total, resumed, checkpoints, stop_signal, tracker.log, advance, first_step)
        if not resumed.step and module.validates:
            callback.record(module.to(device).validation_scores())
        for phase in phases:
            if callback.step < phase.steps.stop:
                module.enter(phase)
                _trainer(module, callback).fit(module, module.batches(callback.step))
            if callback.stop and callback.step < total:
                raise Stopped(callback.stop)
    module.to(device).eval()
    return earlier + callback.history


def _trainer(module: StageModule, callback: TrainingCallback) -> Trainer:
    ranks, compute = module.ranks, module.context.compute
    strategy: DDPStrategy | str = "auto"
    devices: list[int] | int = [compute.device.index or 0] if compute.device.type == "cuda" else 1
    if ranks.world_size > 1:
        strategy = _OwnDeviceDDP(
            compute.device, gradient_as_bucket_view=True, find_unused_parameters=module.skips_parameters
        )
    trainer = Trainer(
        accelerator=compute.device.type,
        devices=devices,
        strategy=strategy,
        plugins=[_Launched(ranks)],
        precision=_LIGHTNING_PRECISIONS[compute.precision],
        accumulate_grad_batches=module.micro_batches_per_step,
        max_epochs=1,
        callbacks=[callback],
        use_distributed_sampler=False,
        barebones=True,
    )
    # Lightning's SIGTERM handler exits with 0 and runs a collective inside the handler, which hangs
    # uneven ranks. It has no switch.
    trainer._signal_connector.register_signal_handlers = lambda: None  # type: ignore[method-assign]
    return trainer


class _OwnDeviceDDP(DDPStrategy):
    """Each rank names only its own device, which is all that Slurm may let it see."""

    def __init__(self, device: torch.device, **options: Any) -> None:
        self._device = device
        super().__init__(**options)

    @property
    def root_device(self) -> torch.device:
        return self._device


class _Launched(LightningEnvironment):
    """The ranks exist before Lightning starts, so it must neither start any nor read Slurm's variables."""

    def __init__(self, ranks: Ranks) -> None:
        super().__init__()
        self._ranks = ranks

    @property
    def creates_processes_externally(self) -> bool:
        return True

    def world_size(self) -> int:
        return self._ranks.world_size

    def global_rank(self) -> int:
        return self._ranks.rank

    def local_rank(self) -> int:
        return self._ranks.local_rank

    def teardown(self) -> None:
        """The next phase needs the environment as it is."""
