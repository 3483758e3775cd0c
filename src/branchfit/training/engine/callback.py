"""The callback that logs, validates, saves and stops, on one step counter across all phases."""

import math
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, Protocol

import torch

from branchfit.console import Advance
from branchfit.distributed.stop_signal import StopSignal
from branchfit.errors import BranchFitError
from branchfit.run.stop import Stop
from branchfit.tasks.base import Metrics
from branchfit.training.engine.checkpoints import Checkpoint, save_checkpoint
from branchfit.training.engine.module import Batch, StageModule


class LossScaler(Protocol):
    def state_dict(self) -> dict[str, Any]: ...

    def load_state_dict(self, state_dict: dict[str, Any]) -> None: ...


class TrainingCallback:
    def __init__(
        self,
        module: StageModule,
        total_steps: int,
        resumed: Checkpoint,
        folder: Path,
        stop_signal: StopSignal,
        track: Callable[[Metrics], None],
        advance: Advance,
        first_step: int,
    ) -> None:
        """`first_step` is what the history calls this module's step 0."""
        self._first_step = first_step
        self._module, self._resumed, self._folder = module, resumed, folder
        self._stop_signal, self._track, self._advance = stop_signal, track, advance
        self._settings = module.context.settings.trainer
        self.step, self.history = resumed.step, resumed.history
        self.stop: Stop | None = None
        # A fixed number of validations, since a sweep's early stopping counts logged values.
        count = self._settings.validations if module.validates else 0
        self._validation_steps = {math.ceil(total_steps * index / count) for index in range(1, count + 1)}
        self._log_every = max(1, min(50, total_steps // 100))
        self._losses: list[torch.Tensor] = []
        self._note = ""
        self._saved_at = self._logged_at = time.monotonic()

    def record(self, metrics: Metrics) -> None:
        row = {"step": self._first_step + self.step, "epoch": self.step / self._module.steps_per_epoch, **metrics}
        self.history.append(row)
        self._track(row)

    def start_phase(self, optimizer: torch.optim.Optimizer, scaler: LossScaler | None = None) -> None:
        """Each phase has a fresh optimiser."""
        self._optimizer, self._scaler = optimizer, scaler
        if self.step > self._module.phase.steps.start:
            state = optimizer.state_dict()
            for key, tensor in self._resumed.optimizer.items():
                index, name = key.split("/")
                state["state"].setdefault(int(index), {})[name] = tensor
            optimizer.load_state_dict(state)
            if scaler and self._resumed.precision:
                scaler.load_state_dict(self._resumed.precision)
        self._resumed = Checkpoint()

    def end_batch(self, batch: Batch, loss: torch.Tensor) -> None:
        module = self._module
        self._losses.append(loss)
        if batch.micro_batch + 1 < module.micro_batches_per_step:
            return
        self.step = batch.step + 1
        self.stop, saves = self._stop_signal.agree(
            time.monotonic() - self._saved_at >= self._settings.checkpoint_seconds
        )
        saves = saves or self.step == module.phase.steps.stop
        validates = self.step in self._validation_steps
        if saves or validates or self.step % self._log_every == 0:
            metrics = self._training_metrics(batch.step)
            self.record(metrics | (module.validation_scores() if validates else {}))
            self._logged_at = time.monotonic()
        if saves:
            self._save()
        self._advance(1, self._note)

    def _training_metrics(self, step: int) -> Metrics:
        """Losses wait on the device until here, so that a GPU is not stalled at every step."""
        module = self._module
        own = torch.tensor([torch.stack(self._losses).mean().item(), module.tokens_seen], dtype=torch.float64)
        losses, tokens = module.ranks.all_reduce(own).tolist()
        self._losses, module.tokens_seen = [], 0
        loss = losses / module.ranks.world_size
        if not math.isfinite(loss):
            raise self._diverged()
        self._note = f"loss {loss:.3f}"
        speed = tokens / max(time.monotonic() - self._logged_at, 1e-6)
        return module.describe_loss(loss) | module.describe_rates(step) | {"train/tokens_per_second": speed}

    def _save(self) -> None:
        weights = self._module.state_dict()
        if not all(tensor.isfinite().all() for tensor in weights.values()):
            raise self._diverged()
        carried = self._module.carried_state()
        if self._module.ranks.is_global_zero:
            moments = self._optimizer.state_dict()["state"] if self.step < self._module.phase.steps.stop else {}
            optimizer = {f"{index}/{name}": value for index, own in moments.items() for name, value in own.items()}
            precision = self._scaler.state_dict() if self._scaler else {}
            save_checkpoint(self._folder, Checkpoint(self.step, weights, optimizer, carried, precision, self.history))
        # No rank may exit, and have its launcher kill the rest, before the file is whole.
        self._module.ranks.barrier()
        self._saved_at = time.monotonic()

    def _diverged(self) -> BranchFitError:
        kept = f"the last good checkpoint is kept in {self._folder}" if any(self._folder.glob("step-*")) else ""
        return BranchFitError(
            f"the loss is not finite by step {self.step} ({kept or 'no checkpoint was saved'}): "
            "lower schedule.lr, or set trainer.precision=32-true"
        )
