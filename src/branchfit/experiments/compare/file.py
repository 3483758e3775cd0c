"""A comparison's YAML file: named configurations, label counts and seeds."""

from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field, NonNegativeInt, PositiveInt, model_validator

from branchfit.experiments.trial import key_of
from branchfit.spec import Spec, listed

Overrides = Annotated[tuple[str, ...], BeforeValidator(lambda value: [] if value is None else listed(value))]
LabelCount = PositiveInt | Literal["all"]
MOST_SEEDS = 1000
OWN_KEYS = {"seed": "seeds", "data.sample": "labels"}


def _seeds(value: object) -> object:
    if isinstance(value, int) and value > MOST_SEEDS:
        raise ValueError(f"seeds={value} is over the limit of {MOST_SEEDS:,}: it is a count, or a list of seeds")
    return list(range(value)) if isinstance(value, int) else value


class ComparisonFile(Spec):
    description: str = ""
    overrides: Overrides = ()
    """Shared by every run."""
    configurations: dict[str, Overrides] = Field(min_length=1)
    """The first is the one that the others are measured against."""
    labels: Annotated[tuple[LabelCount, ...], BeforeValidator(listed), Field(min_length=1)] = ("all",)
    seeds: Annotated[tuple[NonNegativeInt, ...], BeforeValidator(_seeds), Field(min_length=1)] = (0, 1, 2, 3, 4)
    tune: tuple[Overrides, ...] = Field(((),), min_length=1)
    """Every configuration tries each of these on each sample, and keeps the one with the least validation loss."""
    metric: str | None = None
    """Null stands for the task's first headline score."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        for name in ("labels", "seeds"):
            if len(set(getattr(self, name))) < len(getattr(self, name)):
                raise ValueError(f"{name} lists a value twice, which would count one run as two: list each once")
        own, tuned = _keys(*self.configurations.values()), _keys(*self.tune)
        if both := sorted(own & tuned):
            raise ValueError(f"{both[0]} stands in a configuration and in tune: keep it in one of them")
        if taken := sorted((own | tuned | _keys(self.overrides)) & OWN_KEYS.keys()):
            raise ValueError(f"{taken[0]} is set for each run: write it under {OWN_KEYS[taken[0]]}")
        return self

    @property
    def varied_keys(self) -> set[str]:
        return _keys(*self.configurations.values(), *self.tune)


def _keys(*lists: Overrides) -> set[str]:
    return {key_of(word) for words in lists for word in words}
