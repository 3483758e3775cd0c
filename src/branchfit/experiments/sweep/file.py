"""A sweep file in W&B's format, checked, with its parameters as Optuna's distributions."""

import math
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal, Self

from optuna import Trial
from pydantic import Field, PositiveFloat, PositiveInt, ValidationError, field_validator, model_validator

from branchfit.errors import BranchFitError
from branchfit.experiments.yaml_file import read_yaml
from branchfit.settings.trial import Pruning
from branchfit.spec import Spec, first_problem

_OVERRIDE = re.compile(r"\+*[\w.]+=.*", re.DOTALL)
_VARIABLE = re.compile(r"\$\{envvar:([A-Z0-9_]+)\}")


class Parameter(Spec):
    distribution: (
        Literal[
            "constant",
            "categorical",
            "int_uniform",
            "uniform",
            "q_uniform",
            "log_uniform_values",
            "q_log_uniform_values",
        ]
        | None
    ) = None
    value: Any = None
    values: list[Any] | None = Field(None, min_length=1)
    min: int | float | None = None
    max: int | float | None = None
    q: PositiveInt | PositiveFloat = 1

    @model_validator(mode="after")
    def _check(self) -> Self:
        given = self.model_fields_set - {"distribution", "q"}
        if given not in ({"value"}, {"values"}, {"min", "max"}) or (given == {"values"} and not self.values):
            raise ValueError("give it a value, a list of values, or both min and max")
        if not self.choices and (self.min is None or self.max is None or self.min > self.max):
            raise ValueError("min and max must be numbers, and min the lower")
        if self._is_logarithmic and (self.min or 0) <= 0:
            raise ValueError("a logarithmic range needs a min above 0")
        return self

    @property
    def choices(self) -> list[str]:
        """Spelled as a W&B agent spells them. A range has none."""
        listed = [self.value] if "value" in self.model_fields_set else self.values or []
        return list(dict.fromkeys(map(str, listed)))

    @property
    def examples(self) -> list[str]:
        """Every choice, or both ends of the range."""
        return self.choices or [self._spell(end) for end in (self.min, self.max) if end is not None]

    def suggest(self, key: str, trial: Trial) -> str:
        if self.choices:
            return str(trial.suggest_categorical(key, self.choices))
        assert self.min is not None and self.max is not None
        if self._is_whole:
            return str(trial.suggest_int(key, math.ceil(self.min), math.floor(self.max)))
        drawn = trial.suggest_float(key, self.min, self.max, log=self._is_logarithmic)
        # A range's thousandth is finer than a sweep can tell, and keeps the best trial's command short.
        span = drawn if self._is_logarithmic else self.max - self.min or 1
        return self._spell(min(max(round(drawn, 2 - math.floor(math.log10(span))), self.min), self.max))

    @property
    def _is_logarithmic(self) -> bool:
        return "log" in (self.distribution or "")

    @property
    def _is_whole(self) -> bool:
        whole_ends = isinstance(self.min, int) and isinstance(self.max, int)
        return self.distribution == "int_uniform" or (self.distribution is None and whole_ends)

    def _spell(self, number: float) -> str:
        if (self.distribution or "").startswith("q_"):
            number = round(number / self.q) * self.q
        return f"{number:.12g}"


class Metric(Spec):
    name: str
    goal: Literal["minimize", "maximize"] = "minimize"
    target: float | None = None

    @field_validator("name")
    @classmethod
    def _validation_only(cls, name: str) -> str:
        if not name.startswith("validation/"):
            raise ValueError(
                f"metric.name is {name}, but trials are ranked on validation scores only: "
                "name one such as validation/loss"
            )
        return name


class Hyperband(Spec):
    type: Literal["hyperband"]
    min_iter: PositiveInt | None = None
    max_iter: PositiveInt | None = None
    s: PositiveInt | None = None
    eta: int = Field(3, ge=2)
    strict: bool = False

    @model_validator(mode="after")
    def _check(self) -> Self:
        if not (self.min_iter or (self.max_iter and self.s)):
            raise ValueError("early_terminate has no first rung: give min_iter, or max_iter and s")
        return self

    @property
    def pruning(self) -> Pruning:
        first = self.max_iter // self.eta ** min(self.s, 64) if self.max_iter and self.s else self.min_iter
        return Pruning(first_rung=first or 1, eta=self.eta)


class SweepFile(Spec):
    method: Literal["bayes", "random", "grid"]
    metric: Metric
    parameters: dict[str, Parameter] = Field(min_length=1)
    early_terminate: Hyperband | None = None
    run_cap: PositiveInt | None = None
    command: tuple[str, ...] = ()

    # These matter to W&B alone.
    name: str | None = None
    description: str | None = None
    program: str | None = None
    project: str | None = None
    entity: str | None = None

    @field_validator("parameters", mode="before")
    @classmethod
    def _read_parameters(cls, parameters: object) -> object:
        return dict(_dotted(parameters)) if isinstance(parameters, dict) else parameters

    @model_validator(mode="after")
    def _check_grid(self) -> Self:
        ranges = [key for key, parameter in self.parameters.items() if not parameter.choices]
        if self.method == "grid" and ranges:
            raise ValueError(f"a grid cannot cover the range of {ranges[0]}: list its values, or use method: bayes")
        return self

    @property
    def overrides(self) -> list[str]:
        """The settings that `command` gives every trial."""
        return [_VARIABLE.sub(_variable, word) for word in self.command if _OVERRIDE.fullmatch(word)]


def read_sweep(path: Path) -> SweepFile:
    return read_yaml(path, SweepFile, "sweep", "sweeps")


def _dotted(parameters: dict[Any, Any], prefix: str = "") -> Iterator[tuple[str, Parameter]]:
    for key, entry in parameters.items():
        if not isinstance(entry, dict):
            raise ValueError(
                f"parameter {prefix}{key}: write it as {{value: …}}, {{values: […]}} or {{min: …, max: …}}"
            )
        if isinstance(entry.get("parameters"), dict):
            yield from _dotted(entry["parameters"], f"{prefix}{key}.")
            continue
        try:
            yield f"{prefix}{key}", Parameter.model_validate(entry)
        except ValidationError as error:
            raise ValueError(f"parameter {prefix}{key}: {first_problem(error)}") from None


def _variable(found: re.Match[str]) -> str:
    if found[1] not in os.environ:
        raise BranchFitError(f"the sweep's command reads the variable {found[1]}, which is not set: export it")
    return os.environ[found[1]]
