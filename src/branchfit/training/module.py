"""What the stages' Lightning modules share: layer groups, rates, and randomness by step."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from pytorch_lightning import LightningModule
from torch import Tensor, nn

from branchfit.data.cache import cache_folder
from branchfit.hardware import Compute
from branchfit.settings.run import Settings
from branchfit.tasks.base import Metrics
from branchfit.training.ranks import Ranks
from branchfit.training.schedules import SHAPES, Phase, plan_phases


@dataclass(frozen=True)
class Context:
    settings: Settings
    ranks: Ranks
    compute: Compute

    @property
    def cache(self) -> Path:
        return cache_folder(self.settings.cache)


@dataclass(frozen=True)
class Batch:
    step: int
    part: int
    """Which of the step's accumulated batches this is."""


class StageModule(LightningModule, ABC):
    parts_per_step = 1
    skips_parameters = False
    """Whether a step may leave some of the training parameters without a gradient."""
    steps_per_epoch: int
    phase: Phase

    def __init__(self, context: Context) -> None:
        super().__init__()
        self.context, self.schedule, self.ranks = context, context.settings.schedule, context.ranks
        self.tokens_seen = 0

    @abstractmethod
    def layer_groups(self) -> list[list[nn.Parameter]]:
        """From the lowest to the top."""

    @abstractmethod
    def loss(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """The loss to minimise, and the part of it to report."""

    @abstractmethod
    def validate(self) -> Metrics:
        """Scores over all ranks. It is called on each, in eval mode and without gradients."""

    def phases(self) -> list[Phase]:
        max_steps = self.context.settings.trainer.max_steps
        return plan_phases(self.schedule, self.steps_per_epoch, len(self.layer_groups()), max_steps)

    def describe_loss(self, loss: float) -> Metrics:
        return {"train/loss": loss}

    def carried_state(self) -> dict[str, Tensor]:
        """What passes from step to step beside the weights, gathered from all ranks."""
        return {}

    def load_carried_state(self, state: dict[str, Tensor]) -> None:
        pass

    def enter(self, phase: Phase) -> None:
        """Call before each `fit`: DDP never notices a layer that is unfrozen after it wraps the model."""
        self.phase = phase
        self.requires_grad_(False).train()
        for group in self.layer_groups()[-phase.groups :]:
            for parameter in group:
                parameter.requires_grad_(True)

    def batches(self, first_step: int) -> Iterator[Batch]:
        return (
            Batch(step, part)
            for step in range(first_step, self.phase.steps.stop)
            for part in range(self.parts_per_step)
        )

    def configure_optimizers(self) -> torch.optim.Optimizer:
        groups = [
            {"params": chosen, "depth": depth, "weight_decay": self.schedule.weight_decay if decays else 0.0}
            for depth, group in enumerate(reversed(self.layer_groups()[-self.phase.groups :]))
            for decays in (True, False)
            if (chosen := [parameter for parameter in group if (parameter.dim() > 1) == decays])
        ]
        # A fused optimiser unscales fp16's gradients itself, too late for clipping.
        return torch.optim.AdamW(groups, betas=(0.9, 0.99), fused=self.context.compute.precision != "fp16")

    def rates(self, step: int) -> list[float]:
        """Each training group's rate, from the top."""
        top = self.phase.peak_rate * SHAPES[self.schedule.shape](self.phase.progress(step))[0]
        return [top / self.schedule.lr_decay**depth for depth in range(self.phase.groups)]

    def transfer_batch_to_device(self, batch: Batch, device: torch.device, dataloader_idx: int) -> Batch:
        return batch

    def on_train_batch_start(self, batch: Batch, batch_idx: int) -> None:
        rates = self.rates(batch.step)
        momentum = SHAPES[self.schedule.shape](self.phase.progress(batch.step))[1]
        for group in self.trainer.optimizers[0].param_groups:
            group["lr"], group["betas"] = rates[group["depth"]], (momentum, 0.99)
        self.reseed(batch, stream=self.ranks.rank + 1)

    def reseed(self, batch: Batch, stream: int) -> None:
        """Seeding by step leaves no random state to save or restore."""
        entropy = [self.context.settings.seed, batch.step, batch.part, stream]
        seed = int(np.random.SeedSequence(entropy).generate_state(1)[0])
        if self.device.type == "cpu":
            torch.default_generator.manual_seed(seed)
        else:
            torch.manual_seed(seed)

    def training_step(self, batch: Batch, batch_idx: int) -> dict[str, Any]:
        loss, reported = self.loss(batch)
        return {"loss": loss, "reported": reported.detach()}

    def on_before_optimizer_step(self, optimizer: torch.optim.Optimizer) -> None:
        if self.schedule.clip:
            nn.utils.clip_grad_norm_(self.parameters(), self.schedule.clip, foreach=True)

    def validation_scores(self) -> Metrics:
        was_training = self.training
        self.eval()
        with torch.no_grad(), self.context.compute.autocast():
            scores = self.validate()
        self.train(was_training)
        return scores
