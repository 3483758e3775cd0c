"""Python loads this into the ranks of Slurm tests, so that the shipped command itself can be watched and held."""

import os
import time
from pathlib import Path

HELD_STEP = 3


def install():
    import torch

    from branchfit.training.engine.module import StageModule

    start_batch = StageModule.on_train_batch_start

    def hold_last_rank(module, batch, index):
        """Once a run, it lags until it is signalled. The others go on, and block on its gradients."""
        settings, ranks = module.context.settings, module.ranks
        held = Path(f"{settings.stage}.held")
        due = settings.stage in os.environ["HOLD_STAGES"].split() and batch.step == HELD_STEP
        if due and ranks.rank == ranks.world_size - 1 and not held.exists():
            held.touch()
            while not module.trainer.callbacks[0]._stop_signal._asked:
                time.sleep(0.1)
        start_batch(module, batch, index)

    def keep_weights(module):
        name = f"{module.context.settings.stage}-{os.environ['SLURMD_NODENAME']}-{module.phase.steps.stop:03d}.pt"
        torch.save(module.state_dict(), name)

    StageModule.on_train_batch_start, StageModule.on_train_end = hold_last_rank, keep_weights


if "SLURM_STEP_ID" in os.environ:
    install()
