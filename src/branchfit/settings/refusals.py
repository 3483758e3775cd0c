"""The combinations of settings that are refused, each with its reason and fix.

They are checked twice: when the settings are read, and again once the pretrained models have been found.
"""

from collections.abc import Iterator, Sequence

from pydantic import ValidationError

from branchfit.errors import BranchFitError
from branchfit.nn.encoders.awd_lstm import AwdLstmSpec, PairSpec
from branchfit.nn.encoders.base import BaseEncoderSpec
from branchfit.nn.encoders.hub import HubSpec
from branchfit.settings.run import Settings
from branchfit.spec import first_problem
from branchfit.store.encoder import AUTO, HUB, SavedEncoder

Kinds = Sequence[type[BaseEncoderSpec]]


def checked_settings(values: object) -> Settings:
    """Settings from nested plain values, or a one-line error about the first that is wrong or refused."""
    try:
        settings = Settings.model_validate(values)
    except ValidationError as error:
        raise BranchFitError(first_problem(error)) from None
    reason = next(refusals(settings), None)
    if reason:
        raise BranchFitError(reason)
    return settings


def refusals(settings: Settings, found: Sequence[SavedEncoder] = ()) -> Iterator[str]:
    """The first is the one to show."""
    locations = settings.pretrained_locations
    kinds: list[type[BaseEncoderSpec]] = [type(one.manifest.encoder) for one in found]
    kinds += [HubSpec for location in locations if _names_hub(location)]
    kinds += [type(settings.encoder)] if settings.encoder else []
    yield from _starting_point(settings)
    if settings.trains_language_model:
        yield from _language_model(settings, [*kinds, PairSpec] if len(locations) == 2 else kinds, found)
    else:
        yield from _classifier(settings, kinds)
    yield from _any_stage(settings, kinds)
    if len(locations) == 2:
        yield from _pair(kinds, found)


def _names_hub(location: str) -> bool:
    return location == AUTO or location.startswith(HUB)


def _starting_point(settings: Settings) -> Iterator[str]:
    if settings.stage == "pretrain" and settings.pretrained:
        yield "stage=pretrain starts from random weights: use stage=finetune to go on from a pretrained model"
    if settings.encoder and settings.pretrained:
        yield "encoder= builds random weights, and pretrained= brings its own sizes: give only one of them"
    if settings.stage == "finetune" and not settings.pretrained:
        yield "stage=finetune needs a pretrained model: give pretrained= and no encoder=, or use stage=pretrain"
    if not settings.encoder and not settings.pretrained:
        yield "there is no encoder: give encoder=awd_lstm_small for random weights, or pretrained="
    if len(settings.pretrained_locations) > 2:
        yield "pretrained= lists more than two models: give one, or a pair as [forward,backward]"


def _language_model(settings: Settings, kinds: Kinds, found: Sequence[SavedEncoder]) -> Iterator[str]:
    data, schedule = settings.data, settings.schedule
    if not (data.train or data.unlabelled or data.source):
        yield "a language model needs text: give data.train=FILE, or a named set such as data=wikitext103"
    if data.classes or schedule.adapter:
        yield "data.classes and an adapter are for a classifier: leave them out, or use stage=classifier"
    if data.tokens != "auto":
        yield "data.tokens cuts a classifier's texts, and a language model reads them whole: leave it out"
    if data.sample:
        yield "data.sample draws labelled rows for a classifier: shorten a language model's run with trainer.max_steps"
    yield from (kind.not_a_language_model for kind in kinds if kind.not_a_language_model)
    directions = {spec.direction for one in found if isinstance(spec := one.manifest.encoder, AwdLstmSpec)}
    if settings.direction and directions - {settings.direction}:
        yield "fine-tuning keeps the pretrained model's direction: leave direction= out, or set it in stage=pretrain"
    if any(kind.fixed_objective for kind in kinds):
        if schedule.gist_weight or schedule.sampled_pieces:
            yield "a hub model is tuned with its own loss: leave out schedule.gist_weight and schedule.sampled_pieces"
        if not all(one.has_decoder for one in found):
            yield (
                "this checkpoint has no LM head to fine-tune: train it with its classifier (stage=classifier "
                "schedule=gradual), or start from a masked or causal language model"
            )


def _classifier(settings: Settings, kinds: Kinds) -> Iterator[str]:
    data, tokenizer = settings.data, settings.tokenizer
    if not (data.train or data.source or data.classes):
        yield "a classifier needs labelled rows: give data.train=FILE, or a named set such as data=imdb"
    if settings.pretrained and (tokenizer.vocab_size or tokenizer.path):
        yield "a pretrained encoder brings its tokenizer: move it to a new vocabulary with stage=finetune first"
    if settings.pretrained and settings.direction:
        yield "direction= is for language models: a classifier reads in its pretrained encoder's direction"
    if "mean_pool" in settings.baselines and not settings.freezes_encoder:
        yield "mean_pool would read an encoder that the labels have trained: give baselines=[tfidf], or use head_only"
    if settings.schedule.batch_size < 2:
        yield "batch norm needs two rows a step: set schedule.batch_size to 2 or more"
    if settings.layers.cells and not all(kind.has_cells for kind in kinds):
        yield "a transformer has no cell states: use layers=last, concat or mix without layers.cells"
    if settings.self_training_rounds and settings.self_training_obstacle:
        yield f"this run cannot learn from unlabelled text: {settings.self_training_obstacle}"
    if data.classes and not settings.task.has_classes:
        yield "a regression has no classes: leave out data.classes"
    if (
        (adapter := settings.schedule.adapter)
        and not adapter.optional
        and (obstacle := adapter_obstacle(settings, kinds))
    ):
        yield f"schedule=adapter {obstacle}"


def adapter_obstacle(settings: Settings, kinds: Kinds) -> str | None:
    if not all(kind.takes_adapter for kind in kinds):
        return "needs a transformer: give pretrained=auto or pretrained=hf:…, or use schedule=head_only"
    if not settings.caches_states:
        return "trains its head on the cached states of a frozen encoder: leave out schedule.phases and .cache_states"
    return None


def _any_stage(settings: Settings, kinds: Kinds) -> Iterator[str]:
    data, tokenizer = settings.data, settings.tokenizer
    if data.group and len(settings.task.head_columns(data.label)) > 1:
        yield "a head is named after its group or its label column: give data.group with one label column at a time"
    if isinstance(data.folds, int) and not settings.freezes_encoder:
        yield "data.folds would leak through an encoder that trains: use a pretrained one and schedule=head_only"
    if not settings.save.encoder and not settings.freezes_encoder:
        yield "save.encoder=false would lose a trained encoder: use it with a pretrained one and schedule=head_only"
    if settings.trainer.precision == "int8" and not settings.caches_states:
        yield "int8 has no gradients and no dropout: use it with schedule=head_only on cached states, or leave it out"
    if settings.self_training.teacher and settings.self_training.rounds == 0:
        yield "self_training.teacher labels the first round, and self_training.rounds=0 has none: leave one of them out"
    if settings.imitation.teacher and (not settings.trains_language_model or any(k.fixed_objective for k in kinds)):
        yield (
            "imitation.teacher is for an AWD-LSTM in stage=pretrain or finetune: "
            "a classifier takes self_training.teacher"
        )
    if settings.direction and not all(kind.has_direction for kind in kinds):
        yield "direction= is for the AWD-LSTM: leave it out for a bilstm or a hub model"
    if (tokenizer.vocab_size or tokenizer.path) and any(kind.fixed_tokenizer for kind in kinds):
        yield "a hub model keeps its own tokenizer: leave out tokenizer.vocab_size and tokenizer.path"
    if tokenizer.prefix is not None and not any(map(_names_hub, settings.pretrained_locations)):
        yield "tokenizer.prefix goes with pretrained=hf:…, and a saved model keeps the one that it had: leave it out"


def _pair(kinds: Kinds, found: Sequence[SavedEncoder]) -> Iterator[str]:
    if not all(kind.joins_a_pair for kind in kinds):
        yield "a pair is made of two AWD-LSTMs: give any other model as pretrained= by itself"
    sides = [spec for one in found if isinstance(spec := one.manifest.encoder, AwdLstmSpec)]
    if sides and {side.direction for side in sides} != {"forward", "backward"}:
        yield "a pair needs one forward and one backward model: train the other with stage=pretrain and direction="
    if len({one.tokenizer.fingerprint for one in found}) > 1:
        yield "the pair's tokenizers differ, so its tokens would not line up: train one with tokenizer.path=THE_OTHER"
    if len({side.layers for side in sides}) > 1:
        yield "the pair's models differ in depth, so its layers would not line up: train both with one encoder.layers"
