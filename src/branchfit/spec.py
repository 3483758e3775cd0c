"""The base of every typed setting, in configs and in saved files alike."""

from typing import get_args

from pydantic import BaseModel, ConfigDict, ValidationError


class Spec(BaseModel):
    model_config = ConfigDict(
        frozen=True, extra="forbid", coerce_numbers_to_str=True, allow_inf_nan=False, defer_build=True
    )


def first_problem(error: ValidationError) -> str:
    """Pydantic's first complaint as one line, with the dotted key that it concerns."""
    problem = error.errors()[0]
    key = ".".join(str(part) for part in problem["loc"] if isinstance(part, str) and "[" not in part)
    if problem["type"] == "value_error":
        return str(problem["ctx"]["error"])
    if problem["type"] == "extra_forbidden":
        return f"{key} is not a known setting"
    given = problem["input"]
    shown = "" if isinstance(given, dict | bytes) else f", not {str(given)[:60]!r}"
    return f"{key or 'the content'}: {problem['msg'][0].lower()}{problem['msg'][1:]}{shown}"


def members(union: object) -> tuple[type[Spec], ...]:
    """The classes of an annotated union of specs."""
    return get_args(get_args(union)[0])


def listed(value: object) -> object:
    """Let one value stand for a list of one."""
    return value if isinstance(value, list | tuple) else [value]
