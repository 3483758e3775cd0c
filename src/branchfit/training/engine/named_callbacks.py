"""The Lightning callbacks that the settings name, and their state in a checkpoint."""

import io
import pickle
from collections.abc import Collection, Sequence
from pkgutil import resolve_name

import torch
from lightning_fabric.utilities.exceptions import MisconfigurationException
from pytorch_lightning import Callback
from pytorch_lightning.callbacks import EarlyStopping
from torch import Tensor

from branchfit.console import log
from branchfit.errors import BranchFitError
from branchfit.settings.callbacks import TARGET, Callbacks


def new_callbacks(settings: Callbacks) -> list[Callback]:
    callbacks = []
    for name, entry in settings.items():
        arguments = dict(entry)
        target = str(arguments.pop(TARGET))
        try:
            kind = resolve_name(target)
        except (ImportError, AttributeError, ValueError) as error:
            raise BranchFitError(
                f"callbacks.{name}: {target} cannot be imported ({error}): check its name, and PYTHONPATH"
            ) from None
        if not (isinstance(kind, type) and issubclass(kind, Callback)):
            raise BranchFitError(f"callbacks.{name}: {target} must be a subclass of pytorch_lightning.Callback")
        try:
            callbacks.append(kind(**arguments))
        except (TypeError, ValueError, MisconfigurationException) as error:
            raise BranchFitError(f"callbacks.{name} has the wrong settings for {kind.__name__}: {error}") from None
    return callbacks


def check_monitors(callbacks: Sequence[Callback], scores: Collection[str]) -> None:
    """Early stopping would fail only at its first check, or never stop if nothing is validated."""
    # A user's own callback may log any name.
    if not all(type(callback).__module__.startswith("pytorch_lightning.") for callback in callbacks):
        return
    for callback in callbacks:
        if isinstance(callback, EarlyStopping) and not (scores and callback.monitor in (*scores, "train/loss")):
            fix = f"monitor one of {', '.join(scores)}" if scores else "give data.validation, or raise data.holdout"
            raise BranchFitError(
                f"early stopping cannot follow {callback.monitor} in this run: {fix}, with overwrite=true"
            )


def callback_states(callbacks: Sequence[Callback]) -> dict[str, Tensor]:
    """As bytes, since a state may be any nesting of numbers, text and tensors."""
    states = {}
    for callback in callbacks:
        if state := callback.state_dict():
            torch.save(state, buffer := io.BytesIO())
            states[callback.state_key] = torch.frombuffer(buffer.getbuffer(), dtype=torch.uint8).clone()
    return states


def load_callback_states(callbacks: Sequence[Callback], states: dict[str, Tensor]) -> None:
    for callback in callbacks:
        if callback.state_key not in states:
            continue
        stored = io.BytesIO(states[callback.state_key].numpy().tobytes())
        try:
            # Only plain values are read, so a checkpoint cannot make us run code.
            state = torch.load(stored, map_location="cpu", weights_only=True)
        except pickle.UnpicklingError:
            log.warning(f"the state of {type(callback).__name__} holds more than plain values, so it starts afresh")
        else:
            callback.load_state_dict(state)
