"""A language model stage that also imitates a stronger encoder, with no labels."""

import torch
from torch import Tensor, nn

from branchfit.console import log
from branchfit.data.corpus import Corpus, tokenise
from branchfit.errors import BranchFitError
from branchfit.files import digest
from branchfit.nn.encoders.base import Reading
from branchfit.training.language_model import LanguageModel
from branchfit.training.language_stage import LanguageStage
from branchfit.training.lessons import Lessons, draw_up_lessons
from branchfit.training.module import Context
from branchfit.training.objectives import Objective, WindowLoss
from branchfit.training.pseudo_labels import draw_pool
from branchfit.training.starting_point import find_named
from branchfit.training.states import frozen_states
from branchfit.training.stopping import StopWatch

_PHRASE_TOKENS = 24
# A mean of states varies little, and the weights that read it would take long to grow.
_GAIN = 4
_FEWEST_TEXTS = 10


class ImitatingModel(LanguageModel):
    """A head pools many states, so only the mean errors of phrases and of whole windows are penalised."""

    def __init__(
        self, context: Context, objective: Objective, train: Corpus, validation: Corpus | None, lessons: Lessons
    ) -> None:
        super().__init__(context, objective, train, validation)
        self._lessons = lessons
        self.reader = nn.Linear(objective.encoder.widths[-1] // len(objective.directions), lessons.shape[1])
        nn.init.zeros_(self.reader.weight)

    def layer_groups(self) -> list[list[nn.Parameter]]:
        *lower, top = super().layer_groups()
        return [*lower, [*top, *self.reader.parameters()]]

    def penalty(self, result: WindowLoss, step: int, streams: range) -> Tensor:
        assert result.top is not None
        wanted = torch.from_numpy(self._lessons[self.streams.places(step, streams)[..., :-1]]).flatten(0, 1)
        with torch.autocast(self.device.type, enabled=False):
            errors: Tensor = self.reader(_GAIN * result.top) - wanted.to(self.device)
        phrases = errors.tensor_split(max(1, round(errors.shape[1] / _PHRASE_TOKENS)), 1)
        missed = torch.cat([phrase.mean(1) for phrase in phrases]).square().mean() + errors.mean(1).square().mean()
        return result.penalty + self.context.settings.imitation.weight * missed


class ImitationStage(LanguageStage):
    def _training_text(self, *roles: str) -> Corpus:
        own = self.settings.imitation
        assert own.teacher is not None
        self._teacher = find_named(own.teacher, self.context.cache)
        depth = len(self._teacher.load().widths)
        if (layer := own.layer or depth) > depth:
            raise BranchFitError(f"imitation.layer asks for layer {layer}: the teacher has layers 1 to {depth}")
        self._reading = Reading((layer - 1,))
        self._pool = draw_pool(self.inputs.documents(*roles), (), own.rows + 1)
        if len(self._pool) > own.rows:
            self._pool.pop()
            self._start.warnings.append(
                f"only {own.rows:,} of the texts are learned from: raise imitation.rows for more"
            )
            log.warning(self._start.warnings[-1])
        if len(self._pool) < _FEWEST_TEXTS:
            raise BranchFitError(
                f"imitation learns how texts differ, and there are only {len(self._pool)}: give thousands of them"
            )
        self._whole = tokenise(lambda: self._pool, digest(self._pool), self._start.tokenizer, self.context.cache)
        return self._whole

    def _trainee(self, objective: Objective, watch: StopWatch) -> LanguageModel:
        log.info(f"The teacher reads {len(self._pool):,} texts")
        states = frozen_states(self._teacher, self._reading, self._pool, self.context, watch)
        student, teacher = self._start.tokenizer, self._teacher
        # Whatever the precision, so that a run resumes with the same lessons on another machine.
        key = digest(digest(self._pool), student.fingerprint, teacher.fingerprint, self._reading)
        entry = self.context.cache / "lessons" / key[:32]
        with self.context.ranks.leader_first():
            lessons = draw_up_lessons(self._pool, self._whole, student, teacher.tokenizer, states, entry)
        return ImitatingModel(self.context, objective, self._train, self._validation, lessons)
