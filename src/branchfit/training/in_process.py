"""Train a classifier for a caller in Python: one process, no run folder, and no scores."""

import json
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import ValidationError

from branchfit.data.inputs import Inputs
from branchfit.distributed.ranks import Ranks
from branchfit.distributed.stop_signal import StopSignal
from branchfit.errors import BranchFitError
from branchfit.features.compute import Compute
from branchfit.run.folder import RunFolder
from branchfit.run.stop import Stop, Stopped
from branchfit.settings.compose import compose_settings
from branchfit.settings.run import Settings
from branchfit.spec import first_problem
from branchfit.tracking.tracker import Tracker
from branchfit.training.context import Context
from branchfit.training.engine.loop import fit
from branchfit.training.runner import stage_of
from branchfit.training.starting_point import find_pretrained


def train_model(values: Mapping[str, Any], device: str, folder: Path) -> None:
    """`values` are settings by their dotted keys. The model is written into `folder`."""
    with tempfile.TemporaryDirectory() as scratch:
        settings = _settings({"trainer.validations": 1, **values, "out": scratch})
        context = Context(settings, Ranks(), Compute.choose(device, settings.trainer.precision))
        kind = stage_of(settings)
        stage = kind(context, Inputs(settings.data, kind.roles), find_pretrained(settings))
        run, stop_signal = RunFolder(settings, {}), StopSignal(context.ranks, None)
        try:
            fit(stage.module(stop_signal), run.checkpoints, stop_signal, Tracker())
        except Stopped as stopped:
            raise (
                KeyboardInterrupt if stopped.reason is Stop.INTERRUPT else SystemExit(stopped.reason.exit_code)
            ) from None
        stage.calibrate()
        stage.save(folder)


def _settings(values: dict[str, Any]) -> Settings:
    # Labels and columns are any text, which Hydra's grammar cannot always spell.
    weights, text = values.pop("task.class_weights", None), values.pop("data.text")
    plain = compose_settings([f"{key}={_spelled(value)}" for key, value in values.items()]).model_dump()
    plain["data"]["text"] = text
    if weights is not None:
        plain["task"]["class_weights"] = weights
    try:
        return Settings.model_validate(plain)
    except ValidationError as error:
        raise BranchFitError(first_problem(error)) from None


def _spelled(value: object) -> str:
    if isinstance(value, list | tuple | np.ndarray):
        return f"[{','.join(map(_spelled, value))}]"
    return json.dumps(value) if value is None or isinstance(value, bool) else str(value)
