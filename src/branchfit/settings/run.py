"""All the settings of one run, and the combinations that are refused."""

from collections.abc import Callable, Sequence
from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import BeforeValidator, Field, NonNegativeInt, PositiveInt, PrivateAttr, model_validator

from branchfit.data.inputs import LOCATIONS, DataSettings
from branchfit.errors import BranchFitError
from branchfit.nn.encoders import ArchitectureSpec, EncoderSpec
from branchfit.nn.encoders.awd_lstm import Direction
from branchfit.nn.heads import HeadSpec
from branchfit.nn.layers import LayersSpec
from branchfit.settings.imitation import ImitationSettings
from branchfit.settings.logger import LoggerSettings
from branchfit.settings.schedule import ScheduleSettings
from branchfit.settings.self_training import SelfTrainingSettings
from branchfit.settings.trainer import TrainerSettings
from branchfit.settings.trial import TrialSettings
from branchfit.spec import Spec, listed
from branchfit.tasks import TaskSpec

HUB = "hf:"
BASELINES = {"tfidf": "TF-IDF", "mean_pool": "mean pooling"}
LABELS_ALONE = "labels_alone"
"""The prefix of a head's scores from before it learned from unlabelled text."""
_SELF_TRAINING_ROUNDS = 3


class Found(NamedTuple):
    """What the refusals need to know of a model that `pretrained` names."""

    encoder: EncoderSpec
    tokenizer: str
    has_decoder: bool


class TokenizerSettings(Spec):
    vocab_size: int | None = Field(None, ge=300)
    path: str | None = None
    sample_characters: PositiveInt = 20_000_000
    prefix: str | None = None
    """Put before every text of a hub model. Null stands for the one that the model asks for."""


class SaveSettings(Spec):
    name: str | None = None
    half: bool = False
    encoder: bool = True
    report: bool = True


class Settings(Spec):
    stage: Literal["pretrain", "finetune", "classifier"]
    data: DataSettings
    pretrained: str | tuple[str, ...] | None
    encoder: ArchitectureSpec | None = None
    tokenizer: TokenizerSettings
    direction: Direction | None = None
    task: TaskSpec
    layers: LayersSpec
    head: HeadSpec
    schedule: ScheduleSettings
    self_training: SelfTrainingSettings = SelfTrainingSettings()
    imitation: ImitationSettings = ImitationSettings()
    baselines: Annotated[tuple[Literal["tfidf", "mean_pool"], ...], BeforeValidator(listed)] = ("tfidf",)
    trainer: TrainerSettings
    logger: LoggerSettings
    save: SaveSettings
    seed: NonNegativeInt
    out: str | None
    subfolder: bool
    overwrite: bool
    cache: str | None
    trial: TrialSettings | None = None
    _found: Sequence[Found] = PrivateAttr(())

    @property
    def pretrained_locations(self) -> tuple[str, ...]:
        return (self.pretrained,) if isinstance(self.pretrained, str) else self.pretrained or ()

    @property
    def trains_language_model(self) -> bool:
        return self.stage != "classifier"

    @property
    def freezes_encoder(self) -> bool:
        return self.stage == "classifier" and bool(self.pretrained) and self.schedule.trains_top_group_only

    @property
    def caches_states(self) -> bool:
        return self.freezes_encoder and self.schedule.cache_states

    @property
    def self_training_obstacle(self) -> str | None:
        """Why a classifier with these settings cannot learn from unlabelled text."""
        if not self.caches_states:
            return "it needs a pretrained encoder, and schedule=head_only on cached states"
        if self.task.kind != "single_label":
            return "it needs task=single_label"
        if self.data.group or self.data.label[1:]:
            return "it trains one head, so give one data.label and no data.group"
        return None

    @property
    def self_training_rounds(self) -> int:
        """A named set's own unlabelled split is large, so it is read only when rounds or a teacher ask for it."""
        own = self.self_training
        if self.trains_language_model:
            return 0
        if own.rounds != "auto":
            return own.rounds
        if own.teacher:
            return 1
        return _SELF_TRAINING_ROUNDS if self.data.unlabelled and not self.self_training_obstacle else 0

    @property
    def baseline_titles(self) -> dict[str, str]:
        """By the prefix of their metrics."""
        constant = self.task.constant.removeprefix("the ")
        alone = {f"{LABELS_ALONE}/": "labels alone"} if self.self_training_rounds else {}
        return alone | {f"{name}/": BASELINES[name] for name in self.baselines} | {"majority/": constant}

    def deciding(self) -> dict[str, Any]:
        """The settings that decide a run's result. Files count by their content, not by these paths."""
        ignored: dict[str, Any] = dict.fromkeys(
            ("pretrained", "logger", "out", "subfolder", "overwrite", "cache", "trial"), True
        )
        ignored |= {
            "data": {*LOCATIONS, "source"},
            "tokenizer": {"path"},
            "self_training": {"teacher"} if self.self_training_rounds else True,
            "imitation": {"teacher"} if self.imitation.teacher else True,
            "save": {"report"},
            "trainer": TrainerSettings.model_fields.keys() - {"precision", "max_steps"},
        }
        if self.trains_language_model:
            ignored |= dict.fromkeys(("task", "layers", "head", "baselines"), True)
        # Without defaults, a setting that a later release adds leaves older runs resumable.
        values = self.model_dump(mode="json", exclude=ignored, exclude_defaults=True)
        # A kind is its own class's default, and would be left out too.
        for key in ("encoder", "task", "head"):
            if key in values:
                values[key]["kind"] = getattr(self, key).kind
        return values

    @model_validator(mode="after")
    def _refuse_nonsense(self) -> Self:
        for applies, reason in REFUSED:
            if applies(self):
                raise ValueError(reason)
        if self.self_training_rounds and self.self_training_obstacle:
            raise ValueError(f"this run cannot learn from unlabelled text: {self.self_training_obstacle}")
        return self

    def refuse_with(self, found: Sequence[Found]) -> None:
        """Go through the refusals again, now that the pretrained models are known."""
        informed = self.model_copy()
        informed._found = found
        for applies, reason in REFUSED:
            if applies(informed):
                raise BranchFitError(reason)


def _of_found(settings: Settings, key: str) -> list[Any]:
    """One key of each pretrained model's description. Empty until they are found."""
    return [getattr(found.encoder, key, None) for found in settings._found]


def _names_hub(settings: Settings) -> bool:
    return any(location.startswith(HUB) for location in settings.pretrained_locations)


def _is_transformer(settings: Settings) -> bool:
    return _names_hub(settings) or "hub" in _of_found(settings, "kind")


def _is_bilstm(settings: Settings) -> bool:
    return "bilstm" in [settings.encoder and settings.encoder.kind, *_of_found(settings, "kind")]


def _is_pair(settings: Settings) -> bool:
    return len(settings.pretrained_locations) == 2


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
        lambda s: s.data.group and len(s.task.head_columns(s.data.label)) > 1,
        "a head is named after its group or its label column: give data.group with one label column at a time",
    ),
    (
        lambda s: isinstance(s.data.folds, int) and not s.freezes_encoder,
        "data.folds would leak through an encoder that trains: use it with a pretrained one and schedule=head_only",
    ),
    (
        lambda s: s.stage == "classifier" and "mean_pool" in s.baselines and not s.freezes_encoder,
        "mean_pool would read an encoder that the labels have trained: use it with a pretrained one and head_only",
    ),
    (
        lambda s: not s.save.encoder and not s.freezes_encoder,
        "save.encoder=false would lose a trained encoder: use it only with a pretrained one and schedule=head_only",
    ),
    (
        lambda s: s.stage == "classifier" and s.schedule.batch_size < 2,
        "batch norm needs two rows a step: set schedule.batch_size to 2 or more",
    ),
    (
        lambda s: s.trainer.precision == "int8" and not s.caches_states,
        "int8 has no gradients and no dropout: use it with schedule=head_only on cached states, or leave it out",
    ),
    (
        lambda s: s.self_training.teacher and s.self_training.rounds == 0,
        "self_training.teacher labels the first round, and self_training.rounds=0 has none: leave one of them out",
    ),
    (
        lambda s: s.imitation.teacher and (not s.trains_language_model or _is_transformer(s)),
        "imitation.teacher is for an AWD-LSTM in stage=pretrain or finetune: a classifier takes self_training.teacher",
    ),
    # Directions and pairs.
    (
        lambda s: s.trains_language_model and _is_bilstm(s),
        "a bilstm sees the token that it would predict: for a language model use encoder=awd_lstm direction=both",
    ),
    (
        lambda s: s.direction and (_is_bilstm(s) or _is_transformer(s)),
        "direction= is for the AWD-LSTM: leave it out for a bilstm or a hub model",
    ),
    (
        lambda s: len(s.pretrained_locations) > 2,
        "pretrained= lists more than two models: give one, or a pair as [forward,backward]",
    ),
    (
        lambda s: s.trains_language_model and (_is_pair(s) or "pair" in _of_found(s, "kind")),
        "a pair is two language models: run stage=finetune on each, and pair the results for the classifier",
    ),
    (
        lambda s: s.direction and set(_of_found(s, "direction")) - {s.direction},
        "fine-tuning keeps the pretrained model's direction: leave direction= out, or set it in stage=pretrain",
    ),
    (
        lambda s: _is_pair(s) and (_names_hub(s) or set(_of_found(s, "kind")) - {"awd_lstm"}),
        "a pair is made of two AWD-LSTMs: give any other model as pretrained= by itself",
    ),
    (
        lambda s: _is_pair(s) and s._found and set(_of_found(s, "direction")) != {"forward", "backward"},
        "a pair needs one forward and one backward model: train the other with stage=pretrain and direction=",
    ),
    (
        lambda s: len({found.tokenizer for found in s._found}) > 1,
        "the pair's tokenizers differ, so its tokens would not line up: train one with tokenizer.path=THE_OTHER",
    ),
    (
        lambda s: len(set(_of_found(s, "layers"))) > 1,
        "the pair's models differ in depth, so its layers would not line up: train both with one encoder.layers",
    ),
    # Hub models.
    (
        lambda s: s.stage == "classifier" and s.layers.cells and _is_transformer(s),
        "a transformer has no cell states: use layers=last, concat or mix without layers.cells",
    ),
    (
        lambda s: _is_transformer(s) and (s.tokenizer.vocab_size or s.tokenizer.path),
        "a hub model keeps its own tokenizer: leave out tokenizer.vocab_size and tokenizer.path",
    ),
    (
        lambda s: s.tokenizer.prefix is not None and not _names_hub(s),
        "tokenizer.prefix goes with pretrained=hf:…, and a saved model keeps the one that it had: leave it out",
    ),
    (
        lambda s: _is_transformer(s) and (s.schedule.gist_weight or s.schedule.sampled_pieces),
        "a hub model is fine-tuned with its own loss: leave out schedule.gist_weight and schedule.sampled_pieces",
    ),
    (
        lambda s: s.trains_language_model and _is_transformer(s) and not all(one.has_decoder for one in s._found),
        "this checkpoint has no LM head to fine-tune: train it with its classifier (stage=classifier "
        "schedule=gradual), or start from a masked or causal language model",
    ),
]
