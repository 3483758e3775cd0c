"""The Hydra program behind `python train.py` and `branchfit train`."""

import os
import sys
from collections.abc import Sequence

import hydra
from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from omegaconf import DictConfig

from branchfit.cli.imports import quick_imports
from branchfit.cli.mistakes import one_line_errors
from branchfit.files import shipped
from branchfit.run.resuming import resumed_settings, unfinished_settings
from branchfit.settings.compose import named_mistakes, validated
from branchfit.settings.overrides import implied_overrides, quote_overrides
from branchfit.settings.run import Settings


def main(arguments: Sequence[str] | None = None) -> None:
    with one_line_errors(), named_mistakes():
        arguments = sys.argv[1:] if arguments is None else arguments
        if {"WANDB_SWEEP_ID", "WANDB_RUN_ID"} <= os.environ.keys():
            from branchfit.experiments.sweep.agent import run_agents_trial

            return run_agents_trial(arguments)
        sys.argv = [sys.argv[0], *quote_overrides(arguments)]
        # Hydra then raises, rather than printing a trace of its own.
        os.environ["HYDRA_FULL_ERROR"] = "1"
        hydra.main(str(shipped("conf")), "config", version_base="1.3")(_train)()


# Caught here too, since Hydra writes to standard error before it passes an error on.
@one_line_errors()
@named_mistakes()
def _train(config: DictConfig) -> None:
    run = HydraConfig.get()
    if run.mode != RunMode.MULTIRUN:
        settings = validated(config)
        if stored := unfinished_settings(settings):
            defaults = validated(hydra.compose(run.job.config_name))
            named = [override.partition("=")[0].lstrip("+") for override in run.overrides.task]
            settings = resumed_settings(stored, settings, defaults, named)
        return _train_and_summarise(settings)
    if implied := implied_overrides(run.overrides.task):
        config = hydra.compose(run.job.config_name, [*run.overrides.task, *implied])
    _train_and_summarise(validated(config).model_copy(update={"subfolder": True}))


def _train_and_summarise(settings: Settings) -> None:
    with quick_imports():
        from branchfit.cli.summarising import run_and_summarise
        from branchfit.training.launch import train

    run_and_summarise(train, settings)
