"""All the settings of one run, and the combinations that are refused."""

from collections.abc import Callable
from typing import Any, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveInt, model_validator

from branchfit.data.inputs import LOCATIONS, DataSettings
from branchfit.nn.encoders import EncoderSpec
from branchfit.nn.encoders.awd_lstm import Direction
from branchfit.nn.heads import HeadSpec
from branchfit.nn.layers import LayersSpec
from branchfit.settings.logger import LoggerSettings
from branchfit.settings.schedule import ScheduleSettings
from branchfit.settings.trainer import TrainerSettings
from branchfit.settings.trial import TrialSettings
from branchfit.spec import Spec
from branchfit.tasks import TaskSpec


class TokenizerSettings(Spec):
    vocab_size: int | None = Field(None, ge=300)
    path: str | None = None
    sample_characters: PositiveInt = 20_000_000


class SaveSettings(Spec):
    name: str | None = None
    half: bool = False
    encoder: bool = True


class Settings(Spec):
    stage: Literal["pretrain", "finetune", "classifier"]
    data: DataSettings
    pretrained: str | None
    encoder: EncoderSpec | None = None
    tokenizer: TokenizerSettings
    direction: Direction | None = None
    task: TaskSpec
    layers: LayersSpec
    head: HeadSpec
    schedule: ScheduleSettings
    trainer: TrainerSettings
    logger: LoggerSettings
    save: SaveSettings
    seed: NonNegativeInt
    out: str | None
    subfolder: bool
    overwrite: bool
    cache: str | None
    trial: TrialSettings | None = None

    @property
    def trains_language_model(self) -> bool:
        return self.stage != "classifier"

    def deciding(self) -> dict[str, Any]:
        """The settings that decide a run's result. Files count by their content, not by these paths."""
        ignored: dict[str, Any] = dict.fromkeys(
            ("pretrained", "logger", "out", "subfolder", "overwrite", "cache", "trial"), True
        )
        ignored |= {
            "data": {*LOCATIONS, "source"},
            "tokenizer": {"path"},
            "trainer": TrainerSettings.model_fields.keys() - {"precision", "max_steps"},
        }
        if self.trains_language_model:
            ignored |= dict.fromkeys(("task", "layers", "head"), True)
        # Without defaults, a setting that a later release adds leaves older runs resumable.
        return self.model_dump(mode="json", exclude=ignored, exclude_defaults=True)

    @model_validator(mode="after")
    def _refuse_nonsense(self) -> Self:
        for applies, reason in REFUSED:
            if applies(self):
                raise ValueError(reason)
        return self


REFUSED: list[tuple[Callable[[Settings], object], str]] = [
    (
        lambda s: s.stage == "pretrain" and s.pretrained,
        "stage=pretrain starts from random weights: use stage=finetune to go on from a pretrained model",
    ),
    (
        lambda s: s.encoder and s.pretrained,
        "encoder= builds random weights, and pretrained= brings its own sizes: give only one of them",
    ),
    (
        lambda s: s.stage == "finetune" and not s.pretrained,
        "stage=finetune needs a pretrained model: give pretrained= and no encoder=, or use stage=pretrain",
    ),
    (
        lambda s: not s.encoder and not s.pretrained,
        "there is no encoder: give encoder=awd_lstm_small for random weights, or pretrained=",
    ),
    (
        lambda s: s.trains_language_model and not (s.data.train or s.data.unlabelled or s.data.source),
        "a language model needs text: give data.train=FILE, or a named set such as data=wikitext103",
    ),
    (
        lambda s: not s.trains_language_model and not (s.data.train or s.data.source),
        "a classifier needs labelled rows: give data.train=FILE, or a named set such as data=imdb",
    ),
    (
        lambda s: s.stage == "classifier" and s.pretrained and (s.tokenizer.vocab_size or s.tokenizer.path),
        "a pretrained encoder brings its tokenizer: move it to a new vocabulary with stage=finetune first",
    ),
    (
        lambda s: s.trains_language_model and s.data.sample,
        "data.sample draws labelled rows for a classifier: shorten a language model's run with trainer.max_steps",
    ),
    (
        lambda s: s.direction and s.pretrained and s.stage == "classifier",
        "direction= is for language models: a classifier reads in its pretrained encoder's direction",
    ),
    (
        lambda s: len(s.data.label) > 1,
        "data.label names several columns: train on one at a time",
    ),
    (
        lambda s: (
            not s.save.encoder and not (s.stage == "classifier" and s.pretrained and s.schedule.trains_top_group_only)
        ),
        "save.encoder=false would lose a trained encoder: use it only with a pretrained one and schedule=head_only",
    ),
    (
        lambda s: s.stage == "classifier" and s.schedule.batch_size < 2,
        "batch norm needs two rows a step: set schedule.batch_size to 2 or more",
    ),
]
