"""How a language model learns from a stronger encoder."""

from pydantic import PositiveFloat, PositiveInt

from branchfit.spec import Spec


class ImitationSettings(Spec):
    teacher: str | None = None
    """Named as in `pretrained`."""
    layer: PositiveInt | None = None
    """The teacher's, counted from 1. Null stands for its last."""
    weight: PositiveFloat = 30
    rows: PositiveInt = 20_000
    """The most texts to train on, since the teacher's states for each take room in the cache."""
