"""Lightning's trainer, as a run needs it: on ranks that exist already, and with no handlers of signals."""

import logging
import tempfile
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from lightning_fabric.plugins.environments.lightning import LightningEnvironment
from lightning_fabric.utilities.warnings import PossibleUserWarning
from pytorch_lightning import Callback, Trainer
from pytorch_lightning.callbacks import Checkpoint, ProgressBar
from pytorch_lightning.loggers import CSVLogger
from pytorch_lightning.profilers import AdvancedProfiler, PyTorchProfiler, SimpleProfiler
from pytorch_lightning.strategies import DDPStrategy

from branchfit.core.context import Context
from branchfit.distributed.ranks import Ranks

_LIGHTNING_PRECISIONS: dict[str, Any] = {"fp32": "32-true", "int8": "32-true", "bf16": "bf16-mixed", "fp16": "16-mixed"}
_PROFILERS = {"simple": SimpleProfiler, "advanced": AdvancedProfiler, "pytorch": PyTorchProfiler}


@contextmanager
def new_trainer(context: Context, callbacks: Sequence[Callback] = (), outputs: Path | None = None) -> Iterator[Trainer]:
    """For one `fit` or validation. `outputs` takes the profile, and what the user's callbacks log or save."""
    for name in ("pytorch_lightning", "lightning_fabric"):
        logging.getLogger(name).setLevel(logging.ERROR)
    settings = context.settings
    device = context.compute.device
    profiler = settings.trainer.profiler
    # Under Slurm, Lightning loads any hpc_ckpt_* in its root folder, so that is an empty one.
    with warnings.catch_warnings(), tempfile.TemporaryDirectory() as root:
        # Lightning's advice is for the author of a module, and users can do nothing about it.
        warnings.filterwarnings("ignore", category=PossibleUserWarning)
        warnings.filterwarnings("ignore", module="pytorch_lightning")
        trainer = Trainer(
            accelerator=device.type,
            devices=[device.index or 0] if device.type == "cuda" else 1,
            # Smaller buckets and gradients in fp16 were no faster on one machine.
            strategy=_OwnDeviceDDP(device, gradient_as_bucket_view=True) if context.ranks.world_size > 1 else "auto",
            plugins=[_Launched(context.ranks)],
            precision=_LIGHTNING_PRECISIONS[context.compute.precision],
            # The module ends its phase, and the run's callback picks the steps to validate at.
            max_epochs=-1,
            val_check_interval=1,
            check_val_every_n_epoch=None,
            num_sanity_val_steps=0,
            use_distributed_sampler=False,
            callbacks=list(callbacks),
            logger=CSVLogger(outputs, name="", version="") if outputs and settings.callbacks else False,
            profiler=_PROFILERS[profiler](outputs, "profile") if outputs and profiler else None,
            enable_checkpointing=any(isinstance(callback, Checkpoint) for callback in callbacks),
            enable_progress_bar=any(isinstance(callback, ProgressBar) for callback in callbacks),
            enable_model_summary=False,
            default_root_dir=root,
        )
        # Lightning's SIGTERM handler exits with 0 and runs a collective inside the handler, which hangs
        # uneven ranks. It has no switch.
        trainer._signal_connector.register_signal_handlers = lambda: None  # type: ignore[method-assign]
        yield trainer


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
