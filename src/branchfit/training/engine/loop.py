"""Train a run's module through its phases, from its checkpoints."""

from pathlib import Path

from branchfit.console import log, progress
from branchfit.distributed.stop_signal import StopSignal
from branchfit.errors import BranchFitError
from branchfit.run.folder import RunFolder
from branchfit.run.outcome import History
from branchfit.run.stop import Stopped
from branchfit.tracking.tracker import Tracker
from branchfit.training.engine.callback import RunCallback
from branchfit.training.engine.checkpoints import Checkpoint, load_checkpoint
from branchfit.training.engine.module import StageModule
from branchfit.training.engine.named_callbacks import check_monitors, new_callbacks
from branchfit.training.engine.trainer import new_trainer


def fit(module: StageModule, folder: RunFolder, stop_signal: StopSignal, tracker: Tracker) -> History:
    """Raises `Stopped` if the run has to pause."""
    history: History = []
    module.begin(stop_signal, folder.scratch)
    # Once for each of the stage's steps, such as its adapters' and then its heads'.
    while module.has_phase_left():
        history = history + _fit_steps(module, folder, stop_signal, tracker, history)
    return history


def _fit_steps(
    module: StageModule, folder: RunFolder, stop_signal: StopSignal, tracker: Tracker, earlier: History
) -> History:
    """The steps of this history count on from those of the `earlier` one."""
    total = module.steps.phases()[-1].steps.stop
    checkpoints = folder.checkpoints / module.checkpoint_folder
    resumed = _resume(module, checkpoints, total)
    tracker.start(earlier + resumed.history)
    first_step = int(earlier[-1]["step"]) + 1 if earlier else 0
    with progress(module.steps.title, total, resumed.step) as advance, stop_signal.listening():
        callback = RunCallback(module, resumed, checkpoints, stop_signal, tracker.log, advance, first_step)
        if not resumed.step and module.validates:
            with new_trainer(module.steps.context) as trainer:
                trainer.validate(module, datamodule=module.data, verbose=False)
            check_monitors(new_callbacks(module.data.settings.callbacks), module.validation_scores)
            callback.record(module.validation_scores)
        while callback.step < total:
            _train_phase(module, callback, folder.lightning / f"from-step-{first_step + callback.step}")
            if callback.stop and callback.step < total:
                raise Stopped(callback.stop)
    return callback.history


def _resume(module: StageModule, checkpoints: Path, total: int) -> Checkpoint:
    resumed = load_checkpoint(checkpoints)
    if len(set(module.steps.ranks.all_gather(resumed.step))) > 1:
        raise BranchFitError(f"the ranks see different files in {checkpoints}: set out= to a folder on a shared disk")
    if resumed.step:
        log.info(f"Resuming at step {resumed.step:,} of {total:,}")
        module.steps.load_state_dict(resumed.weights)
        module.steps.load_carried_state(resumed.carried)
        module.next_step = resumed.step
        resumed.weights = {}
    return resumed


def _train_phase(module: StageModule, callback: RunCallback, outputs: Path) -> None:
    callback.named_callbacks = new_callbacks(module.data.settings.callbacks)
    with new_trainer(module.steps.context, [*callback.named_callbacks, callback], outputs) as trainer:
        trainer.fit(module, datamodule=module.data)
