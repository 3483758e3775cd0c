"""What the stages' modules share: layer groups, rates, and randomness by step."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from branchfit.core.context import Context
from branchfit.fitting.optimiser import adamw, clip_gradients, group_rates, set_rates, step_seed
from branchfit.fitting.phases import Phase, plan_phases
from branchfit.nn.randomness import seed_global_generators
from branchfit.tasks.base import Metrics


@dataclass(frozen=True)
class Batch:
    step: int
    micro_batch: int
    """Which of the step's accumulated batches this is."""


class StageModule(nn.Module, ABC):
    title = "Training"
    checkpoint_folder = ""
    """Within the run's checkpoints."""
    validates = True
    micro_batches_per_step = 1
    skips_parameters = False
    """Whether a step may leave some of the training parameters without a gradient."""
    encoder_is_fixed = False
    """Whether only adapters, or heads on cached states, train."""
    steps_per_epoch: int
    phase: Phase

    def __init__(self, context: Context) -> None:
        super().__init__()
        self.context, self.schedule, self.ranks = context, context.settings.schedule, context.ranks
        self.device, self.tokens_seen = context.compute.device, 0

    @abstractmethod
    def layer_groups(self) -> list[list[nn.Parameter]]:
        """From the lowest to the top."""

    @abstractmethod
    def loss(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """The loss to minimise, and the part of it to report."""

    @abstractmethod
    def validate(self) -> Metrics:
        """Scores over all ranks. It is called on each, in eval mode and without gradients."""

    @property
    def needs_lightning(self) -> bool:
        """Its import takes longer than training a head, and brings a lone CPU process nothing that a head needs."""
        return not self.encoder_is_fixed or self.ranks.world_size > 1 or self.device.type != "cpu"

    def phases(self) -> list[Phase]:
        max_steps = self.context.settings.trainer.max_steps
        return plan_phases(self.schedule, self.steps_per_epoch, len(self.layer_groups()), max_steps)

    def describe_loss(self, loss: float) -> Metrics:
        return {"train/loss": loss}

    def describe_rates(self, step: int) -> Metrics:
        top = len(self.layer_groups()) - 1
        return {f"lr/group_{top - depth}": rate for depth, rate in enumerate(self.rates(step))}

    def carried_state(self) -> dict[str, Tensor]:
        """What passes from step to step beside the weights, gathered from all ranks."""
        return {}

    def load_carried_state(self, state: dict[str, Tensor]) -> None:
        pass

    def enter(self, phase: Phase) -> None:
        """Call before each phase: DDP never notices a layer that is unfrozen after it wraps the model."""
        self.phase = phase
        # The last phase's gradients would count in this one's clipping.
        self.zero_grad()
        self.requires_grad_(False).train()
        for group in self.layer_groups()[-phase.groups :]:
            for parameter in group:
                parameter.requires_grad_(True)

    def batches(self, first_step: int) -> Iterator[Batch]:
        return (
            Batch(step, micro_batch)
            for step in range(first_step, self.phase.steps.stop)
            for micro_batch in range(self.micro_batches_per_step)
        )

    def new_optimizer(self) -> torch.optim.Optimizer:
        # A fused optimiser unscales fp16's gradients itself, too late for clipping.
        fused = self.context.compute.precision != "fp16"
        return adamw(self.layer_groups()[-self.phase.groups :], self.schedule, fused)

    def rates(self, step: int) -> list[float]:
        """Each training group's rate, from the top."""
        return group_rates(self.schedule, self.phase, step)

    def start_batch(self, batch: Batch, optimizer: torch.optim.Optimizer) -> None:
        set_rates(optimizer, self.rates(batch.step), self.schedule, self.phase, batch.step)
        self.reseed(batch, self.ranks.rank)

    def reseed(self, batch: Batch, rank: int | None) -> None:
        seed = step_seed(self.context.settings.seed, batch.step, rank, batch.micro_batch)
        seed_global_generators(self.device, seed)

    def before_step(self, optimizer: torch.optim.Optimizer) -> None:
        clip_gradients(self, self.schedule)

    def validation_scores(self) -> Metrics:
        was_training = self.training
        self.eval()
        with torch.no_grad(), self.context.compute.autocast():
            scores = self.validate()
        self.train(was_training)
        return scores
