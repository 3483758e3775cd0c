"""`stage=pretrain` and `stage=finetune`: from text to a saved language model."""

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import torch

from branchfit.console import log
from branchfit.core.planning.setup import Setup
from branchfit.core.planning.starting_point import StartingPoint
from branchfit.core.planning.vocabulary import log_frequencies
from branchfit.core.steps import Steps
from branchfit.data.corpus import Corpus, tokenise
from branchfit.distributed.stop_signal import StopSignal
from branchfit.fitting.schedule import ScheduleSpec
from branchfit.nn.encoders.awd_lstm import AwdLstm
from branchfit.nn.encoders.base import Encoder
from branchfit.nn.encoders.hub import HubEncoder
from branchfit.nn.randomness import seed_global_generators
from branchfit.run.outcome import History, Outcome
from branchfit.store.encoder import SavedEncoder
from branchfit.tasks.base import Metrics
from branchfit.training.engine.memory import keep_freed_memory
from branchfit.training.language.hub_objectives import Causal, Masked
from branchfit.training.language.objectives import NextToken, Objective
from branchfit.training.language.scores import LanguageScores, ValidationWindows
from branchfit.training.language.steps import LanguageSteps
from branchfit.training.language.topics import token_topics
from branchfit.training.stage import Stage

_FEWEST_TOKENS_TO_PRETRAIN = 1_000_000

Decoder = dict[str, torch.Tensor]


def _next_token(encoder: AwdLstm, decoder: Decoder | None, train: Corpus, schedule: ScheduleSpec) -> Objective:
    frequencies = log_frequencies(train, len(encoder.embedding))
    topics = token_topics(train, len(encoder.embedding)) if schedule.gist_weight else None
    return NextToken(encoder, decoder["bias"] if decoder else frequencies, frequencies, schedule, topics)


def _own_objective(encoder: HubEncoder, decoder: Decoder, train: Corpus, schedule: ScheduleSpec) -> Objective:
    return {"masked": Masked, "causal": Causal}[encoder.spec.objective](encoder, decoder)


OBJECTIVES: dict[str, Callable[..., Objective]] = {"awd_lstm": _next_token, "hub": _own_objective}
"""By the encoder's kind. The others are no language models, and are refused."""


class LanguageStage(Stage):
    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        context = setup.context
        inputs = setup.inputs
        pretrained = setup.pretrained
        text = ("train", "unlabelled")
        self._start = StartingPoint(
            context, pretrained, partial(inputs.documents, *text), inputs.text_fingerprint(*text)
        )
        self._train = self._training_text(*text)
        self.validation: Corpus | None
        if "validation" in inputs.sources:
            self.validation = self._corpus("validation")
        else:
            self._train, self.validation = self._train.hold_out(self.settings.data.holdout)
        log.info(f"{len(self._train):,} training documents, {self._train.lengths.sum():,} tokens")
        if not pretrained and (tokens := self._train.lengths.sum()) < _FEWEST_TOKENS_TO_PRETRAIN:
            self._start.warnings.append(
                f"{tokens:,} tokens are too few to learn a language from, which takes millions: "
                "give more text, or skip pretraining and use `branchfit fit`"
            )
            log.warning(self._start.warnings[-1])

    def _training_text(self, *roles: str) -> Corpus:
        return self._corpus(*roles)

    def _corpus(self, *roles: str) -> Corpus:
        documents, content = partial(self.inputs.documents, *roles), self.inputs.text_fingerprint(*roles)
        return tokenise(documents, content, self._start.tokenizer, self.context.cache)

    def steps(self, stop_signal: StopSignal, scratch: Path) -> Iterator[Steps]:
        if self.context.compute.device.type == "cpu":
            keep_freed_memory()
        seed_global_generators(self.context.compute.device, self.settings.seed)
        objective = self._objective(self._start.encoder(), self._start.decoder(), self.settings.schedule)
        self._steps = self._trainee(objective, stop_signal)
        yield self._steps

    def _objective(self, encoder: Encoder, decoder: Decoder | None, schedule: ScheduleSpec) -> Objective:
        return OBJECTIVES[encoder.spec.kind](encoder, decoder, self._train, schedule)

    def _trainee(self, objective: Objective, stop_signal: StopSignal) -> LanguageSteps:
        return LanguageSteps(self.context, objective, self._train)

    def save(self, folder: Path) -> None:
        objective = self._steps.objective
        self._start.save_trained(folder / "encoder", objective.encoder, objective.decoder_weights())

    def score(self, folder: Path, history: History) -> Outcome:
        saved = SavedEncoder(folder / "encoder")
        metrics = self._validation_scores(saved)
        warnings = list(self._start.warnings)
        if metrics:
            metrics["validation/perplexity_before"] = history[0]["validation/perplexity"]
            rose = metrics["validation/perplexity"] >= metrics["validation/perplexity_before"]
            # Imitation gives up some perplexity on purpose.
            if rose and not self.settings.imitation.teacher:
                warnings.append("perplexity did not fall: give more text, or lower schedule.lr or schedule.epochs")
        metrics |= {"train/documents": len(self._train), "train/tokens": self._steps.streams.tokens}
        return Outcome(saved.manifest.name, metrics, warnings)

    @torch.no_grad()
    def _validation_scores(self, saved: SavedEncoder) -> Metrics:
        if self.validation is None:
            return {}
        compute = self.context.compute
        plain = self.settings.schedule.model_copy(update={"gist_weight": 0})
        objective = self._objective(saved.load(), saved.load_decoder(), plain).to(compute.device).eval()
        scores = LanguageScores(objective.vocab_size).to(compute.device)
        with compute.autocast():
            for window in ValidationWindows(self.validation, self._steps):
                scores.update(objective, window)
        return scores.finish()
