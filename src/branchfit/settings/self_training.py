"""How a classifier learns from unlabelled text."""

from typing import Literal

from pydantic import NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from branchfit.spec import Spec


class SelfTrainingSettings(Spec):
    rounds: NonNegativeInt | Literal["auto"] = "auto"
    epochs: PositiveFloat = 1.5
    """Of each round, over the labelled rows and the texts that it takes."""
    rows: PositiveInt = 10_000
    """The most unlabelled texts to use, since each one's states take room in the cache."""
    tolerance: NonNegativeFloat = 0
    """By how many standard errors the validation loss may rise, and the last head still be kept."""
    teacher: str | None = None
    """A trained classifier, which labels the texts of the first round."""
