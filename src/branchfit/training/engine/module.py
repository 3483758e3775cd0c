"""What the stages' Lightning modules share: they take the core's steps, one phase to each `fit`.

DDP never notices a layer that is unfrozen after it has wrapped the model, and the ranks then diverge with no error.
So a phase has a `fit` of its own, and with it a new wrapper and a fresh optimiser.
"""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from pytorch_lightning import LightningModule
from pytorch_lightning.strategies import DDPStrategy
from torch import Tensor

from branchfit.core.steps import Batch, Steps
from branchfit.distributed.stop_signal import StopSignal
from branchfit.errors import BranchFitError
from branchfit.files import atomic
from branchfit.inference.classifier import refuse_if_filled
from branchfit.tasks.base import Metrics
from branchfit.training.engine.data import StageDataModule


class StageModule(LightningModule):
    steps: Steps
    """The weights that are training, with the definition of their step. It is there once the trainer has begun."""

    def __init__(self, data: StageDataModule) -> None:
        super().__init__()
        self.data = data
        self.next_step = 0
        """Counted through all the phases of `steps`, and on from a checkpoint."""
        self.reported_loss = torch.zeros(())
        """The last batch's, without penalties."""
        self.validation_scores: Metrics = {}
        self._upcoming: Iterator[Steps] | None = None
        self._phase_began = False
        self._is_calibrated = False

    @property
    def validates(self) -> bool:
        """Whether the present `steps` have scores."""
        return True

    @property
    def checkpoint_folder(self) -> str:
        """That of the present `steps`, within a run's checkpoints."""
        return ""

    def begin(self, stop_signal: StopSignal, scratch: Path) -> None:
        """`scratch` is a folder that all ranks see."""
        self._upcoming = self.data.stage.steps(stop_signal, scratch)

    def has_phase_left(self) -> bool:
        """Whether it needs another `fit`. Ask on every rank, since it prepares what trains next."""
        if self._upcoming is None:
            return True
        if hasattr(self, "steps"):
            if self.next_step < self.steps.phases()[-1].steps.stop:
                return True
            self.steps.to(self.steps.context.compute.device).eval()
        steps = next(self._upcoming, None)
        if steps is not None:
            self.steps = steps
            self.next_step = 0
        return steps is not None

    def setup(self, stage: str) -> None:
        if self._upcoming is None:
            self.begin(StopSignal(self.data.stage.context.ranks, None), self._new_scratch_folder())
        has_phase = self.has_phase_left()
        if stage != "fit":
            return
        if not hasattr(self, "steps"):
            raise BranchFitError("with no labels there is no step to take: give some, or use branchfit.fit")
        if not has_phase:
            raise BranchFitError("no phase is left to train: save the module, or make a new one")
        self._enter_phase(self.next_step)
        self._phase_began = False
        self.trainer.accumulate_grad_batches = self.steps.micro_batches_per_step

    def _new_scratch_folder(self) -> Path:
        """Under the trainer's folder, which the nodes of a cluster share. It goes when the module does."""
        name = None
        if self.trainer.is_global_zero:
            root = Path(self.trainer.default_root_dir).absolute()
            root.mkdir(parents=True, exist_ok=True)
            self._scratch = tempfile.TemporaryDirectory(prefix=".branchfit-", dir=root)
            name = self._scratch.name
        return Path(str(self.trainer.strategy.broadcast(name)))

    def _enter_phase(self, step: int) -> None:
        phase = next(phase for phase in self.steps.phases() if step in phase.steps)
        self.steps.to(self.steps.context.compute.device).enter(phase)
        if self.steps.skips_parameters and isinstance(self.trainer.strategy, DDPStrategy):
            self.trainer.strategy._ddp_kwargs["find_unused_parameters"] = True

    def configure_optimizers(self) -> torch.optim.Optimizer:
        """AdamW over the layer groups that this phase trains."""
        return self.steps.new_optimizer()

    def transfer_batch_to_device(self, batch: Any, device: torch.device, dataloader_idx: int) -> Any:
        """Batches are made on the device."""
        return batch

    def on_train_start(self) -> None:
        self._phase_began = True
        self._stop_at_end_of_phase()

    def on_train_batch_start(self, batch: Batch, batch_idx: int) -> None:
        optimizer = self.trainer.optimizers[0]
        # An optimiser from a subclass has no layer groups, and keeps its own rates.
        if all("depth" in group for group in optimizer.param_groups):
            self.steps.start_batch(batch, optimizer)
        else:
            self.steps.reseed(batch, self.steps.ranks.rank)

    def training_step(self, batch: Batch, batch_idx: int) -> Tensor:
        """The loss to minimise. `train/loss` is logged without the penalties."""
        loss, reported = self.steps.loss(batch)
        self.reported_loss = reported.detach()
        self.log("train/loss", self.reported_loss, prog_bar=True, batch_size=1)
        if batch.micro_batch + 1 == self.steps.micro_batches_per_step:
            self.next_step = batch.step + 1
        return loss

    def on_before_optimizer_step(self, optimizer: torch.optim.Optimizer) -> None:
        self.steps.before_step()

    def on_train_batch_end(self, outputs: Any, batch: Batch, batch_idx: int) -> None:
        self._stop_at_end_of_phase()

    def _stop_at_end_of_phase(self) -> None:
        if self.next_step == self.steps.phase.steps.stop:
            self.trainer.should_stop = True

    def on_fit_end(self) -> None:
        """A phase that a callback or a limit cut short is over too."""
        if not self._phase_began:
            raise BranchFitError("this Trainer has reached its limit, and took no step: make a new one for each phase")
        self.next_step = self.steps.phase.steps.stop

    @contextmanager
    def scoring(self) -> Iterator[None]:
        """For a validation step. Lightning's inference mode would forbid the gradients that calibration takes."""
        with torch.inference_mode(False), torch.no_grad(), self.steps.context.compute.autocast():
            yield

    def log_validation(self, scores: Metrics) -> None:
        """`scores` are those of all ranks together."""
        self.validation_scores = scores
        self.log_dict(scores, sync_dist=True)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint["branchfit"] = {
            "title": self.steps.title,
            "phase_start": self.steps.phase.steps.start,
            "next_step": self.next_step,
            "carried": self.steps.carried_state(),
        }

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        if self.trainer.state.fn != "fit":
            return
        progress = checkpoint["branchfit"]
        if progress["title"] != self.steps.title:
            raise BranchFitError("ckpt_path cannot resume heads that read adapters: python train.py resumes any run")
        # Entering a phase may read the weights, which Lightning would load only afterwards.
        self.load_state_dict(checkpoint["state_dict"])
        self.steps.load_carried_state(progress["carried"])
        self.next_step = progress["next_step"]
        self._enter_phase(progress["phase_start"])

    def save(self, path: str | Path, overwrite: bool = False) -> None:
        """Write a model folder for `branchfit.load` or `pretrained=`, with calibrated heads. Call it on every rank."""
        if self.has_phase_left():
            raise BranchFitError("the module has a phase left to train: call fit while module.has_phase_left()")
        path = Path(path).expanduser()
        stage = self.data.stage
        refuse_if_filled(path, "choose a new folder, or replace a model with overwrite=True", overwrite)
        if not self._is_calibrated:
            stage.calibrate()
            self._is_calibrated = True
        stage.context.ranks.barrier()
        if stage.context.ranks.is_global_zero:
            with atomic(path.resolve()) as scratch:
                stage.save(scratch)
        stage.context.ranks.barrier()
