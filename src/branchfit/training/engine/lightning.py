"""A phase under Lightning's trainer, which brings DDP, mixed precision and accumulated gradients."""

import logging
import warnings
from typing import Any

import torch
from lightning_fabric.plugins.environments.lightning import LightningEnvironment
from lightning_fabric.utilities.warnings import PossibleUserWarning
from pytorch_lightning import LightningModule, Trainer
from pytorch_lightning.strategies import DDPStrategy
from torch import Tensor

from branchfit.distributed.ranks import Ranks
from branchfit.training.engine.callback import TrainingCallback
from branchfit.training.engine.module import Batch, StageModule

_LIGHTNING_PRECISIONS: dict[str, Any] = {"fp32": "32-true", "int8": "32-true", "bf16": "bf16-mixed", "fp16": "16-mixed"}


def train_under_lightning(module: StageModule, callback: TrainingCallback) -> None:
    for name in ("pytorch_lightning", "lightning_fabric"):
        logging.getLogger(name).setLevel(logging.ERROR)
    with warnings.catch_warnings():
        # Lightning's advice is for the author of a module, and users can do nothing about it.
        warnings.filterwarnings("ignore", category=PossibleUserWarning)
        warnings.filterwarnings("ignore", module="pytorch_lightning")
        _trainer(module).fit(_Hooks(module, callback), module.batches(callback.step))


class _Hooks(LightningModule):
    def __init__(self, stage: StageModule, callback: TrainingCallback) -> None:
        super().__init__()
        self.stage, self._callback = stage, callback

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return self.stage.new_optimizer()

    def on_train_start(self) -> None:
        self._callback.start_phase(self.trainer.optimizers[0], self.trainer.precision_plugin)

    def transfer_batch_to_device(self, batch: Batch, device: torch.device, dataloader_idx: int) -> Batch:
        return batch

    def on_train_batch_start(self, batch: Batch, batch_idx: int) -> None:
        self.stage.start_batch(batch, self.trainer.optimizers[0])

    def training_step(self, batch: Batch, batch_idx: int) -> dict[str, Tensor]:
        loss, reported = self.stage.loss(batch)
        return {"loss": loss, "reported": reported.detach()}

    def on_before_optimizer_step(self, optimizer: torch.optim.Optimizer) -> None:
        self.stage.before_step(optimizer)

    def on_train_batch_end(self, outputs: Any, batch: Batch, batch_idx: int) -> None:
        self._callback.end_batch(batch, outputs["reported"])
        self.trainer.should_stop = self._callback.stop is not None


def _trainer(module: StageModule) -> Trainer:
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
