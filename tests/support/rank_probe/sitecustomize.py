"""Python loads this into the ranks of Slurm tests, so that the shipped command itself can be watched and held."""

import os
import time
from pathlib import Path

HELD_STEP = 3


def install():
    import torch

    from branchfit.training.engine import loop

    train_phase = loop._train_phase

    def hold_last_rank(callback, batch):
        """Once a run, it lags until it is signalled. The others go on, and block on its gradients."""
        settings, ranks = callback._steps.context.settings, callback._steps.ranks
        held = Path(f"{settings.stage}.held")
        due = settings.stage in os.environ["HOLD_STAGES"].split() and batch.step == HELD_STEP
        if due and ranks.rank == ranks.world_size - 1 and not held.exists():
            held.touch()
            while not callback._stop_signal._asked:
                time.sleep(0.1)

    def watch_phase(module, callback, outputs):
        steps = module.steps

        def start_batch(batch, optimizer):
            hold_last_rank(callback, batch)
            type(steps).start_batch(steps, batch, optimizer)

        steps.start_batch = start_batch
        train_phase(module, callback, outputs)
        name = f"{steps.context.settings.stage}-{os.environ['SLURMD_NODENAME']}-{steps.phase.steps.stop:03d}.pt"
        torch.save(steps.state_dict(), name)

    loop._train_phase = watch_phase


if "SLURM_STEP_ID" in os.environ:
    install()
