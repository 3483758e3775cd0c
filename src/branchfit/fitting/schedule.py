"""How a stage is trained."""

from typing import Literal, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from branchfit.nn.dropout import Dropouts
from branchfit.nn.heads.base import BaseHeadSpec
from branchfit.nn.heads.branching import FEW_CLASSES
from branchfit.spec import Spec

_STEPS_A_CLASS, _MOST_COUNTED_CLASSES = 8, 200

Effort = Literal["quick", "normal", "best"]


class PhaseSpec(Spec):
    groups: PositiveInt | Literal["all"]
    """How many layer groups train, counted from the top."""
    epochs: NonNegativeFloat | None = None
    """Null stands for `schedule.epochs`."""
    lr_scale: PositiveFloat = 1


class AdapterSpec(Spec):
    rank: PositiveInt | Literal["auto"] = "auto"
    """`auto` is 12, or 4 with under 100 rows, or less where that would take over 150,000 bytes."""
    layers: PositiveInt | Literal["auto", "all"] = "auto"
    """How many get it, from the top. `auto` is a third, or more with thousands of rows or `effort=best`."""
    lr: PositiveFloat = 0.003
    """For an adapter in all layers. One in a third of them learns at three times this."""
    steps: PositiveInt | Literal["auto"] = "auto"
    """`auto` grows with the root of the number of rows."""
    strength: PositiveFloat | Literal["auto"] = "auto"
    """What its update is multiplied by, once it is trained. `auto` grows to 1 with the rows."""
    tokens: int = Field(96, ge=8)
    """It learns from this many tokens of each text, taken where the evidence is. `data.tokens` is the head's."""
    optional: bool = False
    """Whether to train a head alone where an adapter cannot be trained, or where the heads are many."""


class ScheduleSpec(Spec):
    name: str
    phases: tuple[PhaseSpec, ...] = Field(min_length=1)
    lr: PositiveFloat
    epochs: PositiveFloat
    batch_size: PositiveInt
    shape: Literal["one_cycle", "slanted_triangular"] = "one_cycle"
    lr_decay: float = Field(2.6, ge=1)
    weight_decay: NonNegativeFloat = 0.1
    clip: PositiveFloat | None = None
    drop_mult: NonNegativeFloat = 1
    dropout: Dropouts = Dropouts()

    # Language models.
    window: PositiveInt = 70
    activation_penalty: NonNegativeFloat = 2
    change_penalty: NonNegativeFloat = 1
    gist_weight: NonNegativeFloat = 0
    sampled_pieces: int | None = Field(None, ge=100)
    """Train against about this many tokens instead of the whole vocabulary. Validation always uses all."""

    # Classifiers.
    label_smoothing: float = Field(0, ge=0, lt=1)
    min_steps: NonNegativeInt | Literal["auto"] = 0
    """Epochs on few rows are stretched, so that `epochs` of them take each head this many steps."""
    like_lengths: bool = False
    """A step takes rows of about one length, which a training LSTM reads faster."""
    cache_states: bool = True
    grad_tokens: PositiveInt = 1400
    adapter: AdapterSpec | None = None

    def least_steps(self, classes: int, head: BaseHeadSpec) -> int:
        if self.min_steps != "auto":
            return self.min_steps
        steps = max(head.least_steps, _STEPS_A_CLASS * min(max(classes, FEW_CLASSES), _MOST_COUNTED_CLASSES))
        # An adapter has drawn the classes apart already, and a hybrid head's other parts do most of the rest.
        is_quick = head.has_linear_terms and self.adapter and self.adapter.layers == "auto"
        return steps // 3 if is_quick else steps

    @property
    def trains_top_group_only(self) -> bool:
        return all(phase.groups == 1 for phase in self.phases)

    @model_validator(mode="after")
    def _check_length(self) -> Self:
        if all(phase.epochs == 0 for phase in self.phases):
            raise ValueError("every phase in schedule.phases has 0 epochs: give one a length")
        return self


# Far shorter than the article's 20 epochs at 0.02, which overfit states that carry no encoder dropout.
HEAD_ONLY = ScheduleSpec(
    name="head_only",
    phases=(PhaseSpec(groups=1),),
    lr=0.006,
    epochs=5,
    min_steps="auto",
    batch_size=24,
    drop_mult=1.25,
    label_smoothing=0.1,
    dropout=Dropouts(embedding=0.05, input=0.4, weight=0.5, hidden=0.3),
)
"""The default schedule. The other schedules of a classifier start from its batch size and regularisation."""
