"""The callback that logs, validates, saves and stops a run, on one step counter across all phases."""

import math
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from pytorch_lightning import Callback, LightningModule, Trainer

from branchfit.console import Advance, log
from branchfit.core.steps import Batch
from branchfit.distributed.stop_signal import StopSignal
from branchfit.errors import BranchFitError
from branchfit.run.stop import Stop
from branchfit.tasks.base import Metrics
from branchfit.training.engine.checkpoints import Checkpoint, save_checkpoint
from branchfit.training.engine.module import StageModule
from branchfit.training.engine.named_callbacks import callback_states, load_callback_states


class RunCallback(Callback):
    """It comes after the user's callbacks, so that it saves their state as they left it, and sees if they stop."""

    def __init__(
        self,
        module: StageModule,
        resumed: Checkpoint,
        folder: Path,
        stop_signal: StopSignal,
        track: Callable[[Metrics], None],
        advance: Advance,
        first_step: int,
    ) -> None:
        """`first_step` is what the history calls step 0 of the module's present `steps`."""
        self._module = module
        self._steps = module.steps
        self._resumed = resumed
        self._folder = folder
        self._stop_signal = stop_signal
        self._track = track
        self._advance = advance
        self._first_step = first_step
        self._settings = module.steps.context.settings.trainer
        self.history = resumed.history
        self.step = resumed.step
        self.stop: Stop | None = None
        """Why the run is to pause, if it is."""
        self.named_callbacks: Sequence[Callback] = ()
        """The user's, for the present phase."""
        total_steps = module.steps.phases()[-1].steps.stop
        # A fixed number of validations, since a sweep's early stopping counts logged values.
        count = self._settings.validations if module.validates else 0
        self._validation_steps = {math.ceil(total_steps * index / count) for index in range(1, count + 1)}
        self._log_every = max(1, min(50, total_steps // 100))
        self._losses: list[torch.Tensor] = []
        self._row: Metrics = {}
        self._note = ""
        self._is_save_due = False
        self._is_paused = False
        self._saved_at = self._logged_at = time.monotonic()

    def record(self, metrics: Metrics) -> None:
        row = {"step": self._first_step + self.step, "epoch": self.step / self._steps.steps_per_epoch, **metrics}
        self.history.append(row)
        self._track(row)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """A phase starts with a fresh optimiser and fresh callbacks, unless the run resumes within it."""
        if self.step > self._steps.phase.steps.start:
            state = trainer.optimizers[0].state_dict()
            for key, tensor in self._resumed.optimizer.items():
                index, name = key.split("/")
                state["state"].setdefault(int(index), {})[name] = tensor
            trainer.optimizers[0].load_state_dict(state)
            if self._resumed.precision:
                trainer.precision_plugin.load_state_dict(self._resumed.precision)
            load_callback_states(self.named_callbacks, self._resumed.callbacks)
        self._resumed = Checkpoint()
        self._losses = []

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Batch, batch_idx: int
    ) -> None:
        self._losses.append(self._module.reported_loss)
        # The trainer would validate after every batch. This lets it only at our steps.
        trainer.limit_val_batches = 0
        if batch.micro_batch + 1 < self._steps.micro_batches_per_step:
            return
        self.step = batch.step + 1
        wants_checkpoint = time.monotonic() - self._saved_at >= self._settings.checkpoint_seconds
        self.stop, self._is_save_due = self._stop_signal.agree(wants_checkpoint)
        validates = self.step in self._validation_steps
        if validates or self._is_save_due or self._ends_phase(trainer) or self.step % self._log_every == 0:
            self._row = self._training_metrics(batch.step)
        if validates and any(trainer.num_val_batches):
            trainer.limit_val_batches = 1.0
        else:
            self._end_step(trainer)

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._row |= self._module.validation_scores
        self._end_step(trainer)

    def _ends_phase(self, trainer: Trainer) -> bool:
        return trainer.should_stop or self.step == self._steps.phase.steps.stop

    def _end_step(self, trainer: Trainer) -> None:
        if self._row:
            self.record(self._row)
            self._row = {}
            self._logged_at = time.monotonic()
        self._advance(1, self._note)
        if self._is_save_due and not self._ends_phase(trainer):
            self._save(trainer)
            self._is_paused = trainer.should_stop = self.stop is not None

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """A phase that a callback stopped is saved as whole, so that the run never goes back into it."""
        if self._is_paused:
            return
        skipped = self._steps.phase.steps.stop - self.step
        if skipped:
            log.info(f"A callback ended this phase early, at step {self.step:,} of {self.step + skipped:,}")
            self._advance(skipped, self._note)
            self.step += skipped
        self._save(trainer)

    def _training_metrics(self, step: int) -> Metrics:
        """Losses wait on the device until here, so that a GPU is not stalled at every step."""
        steps = self._steps
        on_this_rank = torch.tensor([torch.stack(self._losses).mean().item(), steps.tokens_seen], dtype=torch.float64)
        losses, tokens = steps.ranks.all_reduce(on_this_rank).tolist()
        self._losses = []
        steps.tokens_seen = 0
        loss = losses / steps.ranks.world_size
        if not math.isfinite(loss):
            raise self._diverged()
        self._note = f"loss {loss:.3f}"
        speed = tokens / max(time.monotonic() - self._logged_at, 1e-6)
        return steps.describe_loss(loss) | steps.describe_rates(step) | {"train/tokens_per_second": speed}

    def _save(self, trainer: Trainer) -> None:
        steps = self._steps
        checkpoint = Checkpoint(self.step, steps.state_dict(), history=self.history)
        if not all(tensor.isfinite().all() for tensor in checkpoint.weights.values()):
            raise self._diverged()
        checkpoint.carried = steps.carried_state()
        checkpoint.precision = trainer.precision_plugin.state_dict()
        if self.step < steps.phase.steps.stop:
            for index, moments in trainer.optimizers[0].state_dict()["state"].items():
                checkpoint.optimizer |= {f"{index}/{name}": value for name, value in moments.items()}
            checkpoint.callbacks = callback_states(self.named_callbacks)
        if steps.ranks.is_global_zero:
            save_checkpoint(self._folder, checkpoint)
        # No rank may exit, and have its launcher kill the rest, before the file is whole.
        steps.ranks.barrier()
        self._saved_at = time.monotonic()

    def _diverged(self) -> BranchFitError:
        kept = f"the last good checkpoint is kept in {self._folder}" if any(self._folder.glob("step-*")) else ""
        return BranchFitError(
            f"the loss is not finite by step {self.step} ({kept or 'no checkpoint was saved'}): "
            "lower schedule.lr, or set trainer.precision=32-true"
        )
