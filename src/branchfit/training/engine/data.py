"""What the stages' data modules share: the settings, the tokenised data, and batches that follow from the step."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any, ClassVar, Self

from pytorch_lightning import LightningDataModule, Trainer

from branchfit.core.context import Context
from branchfit.core.planning.setup import Setup, set_up
from branchfit.distributed.placement import check_batch
from branchfit.distributed.ranks import Ranks
from branchfit.errors import BranchFitError
from branchfit.features.compute import Compute
from branchfit.settings.compose import compose_settings
from branchfit.settings.run import Settings
from branchfit.settings.trainer import PRECISIONS
from branchfit.training.stage import Stage


@dataclass(frozen=True)
class Batches:
    """Takes the place of a `DataLoader`. Each rank makes its own share of a batch, so it needs no sampler."""

    count: int
    make: Callable[[], Iterator[Any]]

    def __len__(self) -> int:
        return self.count

    def __iter__(self) -> Iterator[Any]:
        return islice(self.make(), self.count)


class StageDataModule(LightningDataModule):
    stages: ClassVar[tuple[str, ...]]
    """The values of `stage` that it serves."""
    settings: Settings
    stage: Stage
    """The data, read, checked and tokenised. It is there once the trainer has called `setup`."""

    def __init__(self, *overrides: str | Settings) -> None:
        """`overrides` are the arguments of `python train.py`, such as `"data.train=texts.csv"`."""
        super().__init__()
        if overrides and isinstance(overrides[0], Settings):
            self.settings = overrides[0]
        else:
            self.settings = compose_settings([str(override) for override in overrides])
        if self.settings.stage not in self.stages:
            choices = " or ".join(f"stage={stage}" for stage in self.stages)
            raise BranchFitError(f"{type(self).__name__} does not serve stage={self.settings.stage}: give {choices}")

    @classmethod
    def of(cls, stage: Stage) -> Self:
        """For data that has been read already."""
        data = cls(stage.settings)
        data.stage = stage
        return data

    def setup(self, stage: str) -> None:
        """Read the data, once. It waits until now, since only the trainer knows the ranks and the device."""
        if hasattr(self, "stage"):
            return
        assert self.trainer is not None
        context = _context_under(self.trainer, self.settings)
        with context.ranks.global_zero_first():
            self.stage = self._read(set_up(context))

    def _read(self, setup: Setup) -> Stage:
        raise NotImplementedError

    def train_dataloader(self) -> Batches:
        """An epoch of the phase that is training, from wherever the module stands."""
        steps = self.module.steps
        count = min(steps.steps_per_epoch, len(steps.phase.steps)) * steps.micro_batches_per_step
        return Batches(count, lambda: steps.batches(self.module.next_step))

    @property
    def module(self) -> Any:
        """The module that the trainer has paired with this data."""
        assert self.trainer is not None
        return self.trainer.lightning_module


def _context_under(trainer: Trainer, settings: Settings) -> Context:
    """The trainer's ranks, device, precision and accumulation take the place of those in the settings."""
    if getattr(trainer.strategy, "_start_method", "popen") != "popen":
        raise BranchFitError('spawned ranks cannot hand the model back: run a script, with strategy="ddp"')
    device = trainer.strategy.root_device
    if device.type == "mps" and settings.trainer.accelerator != "mps":
        raise BranchFitError('LSTMs are reported to learn wrongly on MPS: give the Trainer accelerator="cpu"')
    if trainer.precision not in PRECISIONS:
        raise BranchFitError(f"precision={trainer.precision} cannot be used: give 32-true, bf16-mixed or 16-mixed")
    precision = "int8" if settings.trainer.precision == "int8" else PRECISIONS[trainer.precision]
    compute = Compute.choose(str(device) if device.type == "cuda" else device.type, precision)
    accumulated = max(trainer.accumulate_grad_batches, settings.trainer.accumulate_grad_batches)
    trainer_settings = settings.trainer.model_copy(update={"accumulate_grad_batches": accumulated})
    settings = settings.model_copy(update={"trainer": trainer_settings})
    check_batch(settings, trainer.world_size)
    ranks = Ranks(trainer.global_rank, trainer.world_size, trainer.local_rank, trainer.num_devices)
    return Context(settings, ranks, compute)
