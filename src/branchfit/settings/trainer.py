"""Where a stage is trained, and for how long."""

import re
from typing import Annotated, Literal

from pydantic import BeforeValidator, NonNegativeInt, PositiveFloat, PositiveInt

from branchfit.data.batches import TOKEN_BUDGET
from branchfit.spec import Spec

PRECISIONS = {"32": "fp32", "32-true": "fp32", "bf16-mixed": "bf16", "16": "fp16", "16-mixed": "fp16"}


def _precision(value: object) -> str:
    return PRECISIONS.get(str(value), str(value))


def _devices(value: object) -> object:
    if value in (-1, "auto"):
        return "auto"
    listed = isinstance(value, list | tuple) and 0 < len(value) == len(set(map(str, value)))
    if not (listed or (isinstance(value, int) and value > 0)):
        raise ValueError(f"trainer.devices={value} cannot be used: give a count, auto, or different GPUs as [0,2]")
    return value


def _seconds(value: object) -> object:
    """Lightning's DD:HH:MM:SS or its mapping, any tail of the first, or plain seconds."""
    units = {"seconds": 1, "minutes": 60, "hours": 3600, "days": 86400}
    if isinstance(value, dict) and value.keys() <= units.keys():
        return sum(float(amount) * units[unit] for unit, amount in value.items())
    if isinstance(value, str):
        if not re.fullmatch(r"(\d+:){0,3}\d+", value):
            raise ValueError(f"trainer.max_time={value} is not a time: write DD:HH:MM:SS, or seconds")
        return sum(int(part) * unit for part, unit in zip(reversed(value.split(":")), units.values(), strict=False))
    return value


class TrainerSettings(Spec):
    accelerator: Literal["auto", "cpu", "gpu", "cuda", "mps"] = "auto"
    devices: Annotated[PositiveInt | Literal["auto"] | tuple[NonNegativeInt, ...], BeforeValidator(_devices)] = "auto"
    num_nodes: PositiveInt | Literal["auto"] = "auto"
    precision: Annotated[Literal["auto", "fp32", "bf16", "fp16", "int8"], BeforeValidator(_precision)] = "auto"
    max_steps: Annotated[PositiveInt | None, BeforeValidator(lambda v: None if v == -1 else v)] = None
    max_time: Annotated[PositiveFloat | None, BeforeValidator(_seconds)] = None
    threads: PositiveInt | None = None
    accumulate_grad_batches: PositiveInt = 1
    token_budget: PositiveInt = TOKEN_BUDGET
    validations: PositiveInt = 10
    checkpoint_seconds: PositiveFloat = 120
    profiler: Literal["simple", "advanced", "pytorch"] | None = None
