"""The Lightning callbacks of a run: by name, a class and its arguments."""

from typing import Annotated, Any

from pydantic import AfterValidator

TARGET = "_target_"
EARLY_STOPPING = "pytorch_lightning.callbacks.EarlyStopping"


def _with_targets(callbacks: dict[str, dict[str, Any]]) -> dict[str, dict[str, Any]]:
    for name, entry in callbacks.items():
        if TARGET not in entry:
            raise ValueError(f"callbacks.{name} names no class: add +callbacks.{name}.{TARGET}=MODULE.CLASS")
    return callbacks


Callbacks = Annotated[dict[str, dict[str, Any]], AfterValidator(_with_targets)]
