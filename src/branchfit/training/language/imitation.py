"""A language model stage that also imitates a stronger encoder, with no labels."""

import torch
from torch import Tensor, nn

from branchfit.console import log
from branchfit.core.context import Context
from branchfit.core.planning.setup import Setup
from branchfit.data.corpus import Corpus, tokenise
from branchfit.distributed.stop_signal import StopSignal
from branchfit.errors import BranchFitError
from branchfit.files import digest
from branchfit.fitting.pseudo_labels import draw_pool
from branchfit.nn.autocast import no_autocast
from branchfit.nn.encoders.base import LayerSelection
from branchfit.store.named import find_named
from branchfit.training.language.objectives import Objective, WindowLoss
from branchfit.training.language.stage import LanguageStage
from branchfit.training.language.steps import LanguageSteps
from branchfit.training.language.teacher_targets import TeacherTargets, build_teacher_targets
from branchfit.training.states import teacher_states

# A mean of states varies little, and the weights that read it would take long to grow.
_GAIN = 4
_FEWEST_TEXTS = 10


class ImitationSteps(LanguageSteps):
    """A head pools a text's states, so what is penalised at each token is the mean error of its text so far.

    That teaches a state to hold what its token adds. Were each state's own error penalised, it would hold a guess at
    the whole text, and the mean of such guesses gives the end of a text too little say.
    """

    def __init__(self, context: Context, objective: Objective, train: Corpus, targets: TeacherTargets) -> None:
        super().__init__(context, objective, train)
        self._targets = targets
        self.reader = nn.Linear(objective.encoder.widths[-1] // len(objective.directions), targets.shape[1])
        nn.init.zeros_(self.reader.weight)
        self._summed = torch.zeros(self.streams.count, len(objective.directions), targets.shape[1])
        """The errors of each stream's unfinished text. A rank keeps up its own rows only."""

    def layer_groups(self) -> list[list[nn.Parameter]]:
        *lower, top = super().layer_groups()
        return [*lower, [*top, *self.reader.parameters()]]

    def penalty(self, result: WindowLoss, step: int, streams: range) -> Tensor:
        assert result.top is not None
        wanted = torch.from_numpy(self._targets[self.streams.places(step, streams)[..., :-1]]).to(self.device)
        read, lengths = (counts.to(self.device) for counts in self.streams.progress(step, streams))
        with no_autocast(self.device):
            errors = self.reader(_GAIN * result.top).view(wanted.shape) - wanted
        self._summed = self._summed.to(self.device)
        carried = self._summed[streams.start : streams.stop].transpose(0, 1)
        if step % self.steps_per_epoch == 0:
            carried.zero_()
        sums = sums_so_far(errors, read, carried)
        carried.copy_(sums[:, :, -1].detach())
        # A text's first tokens say little about it, so the weight grows from 0 to 2 along the text.
        missed = ((sums / read[..., None]).square().mean(-1) * 2 * read / lengths).mean()
        return result.penalty + self.context.settings.imitation.weight * missed

    def carried_state(self) -> dict[str, Tensor]:
        own = self.ranks.shard(self.streams.count)
        summed = self.ranks.all_gather_rows(self._summed[own.start : own.stop].cpu(), self.streams.count)
        return {**super().carried_state(), "errors": summed}

    def load_carried_state(self, state: dict[str, Tensor]) -> None:
        super().load_carried_state({name: values for name, values in state.items() if name != "errors"})
        self._summed = state["errors"].clone()


def sums_so_far(values: Tensor, read: Tensor, carried: Tensor) -> Tensor:
    """Sum `values` [directions, streams, window, width] over the last `read` [streams, window] tokens up to each.

    Where those reach back past the window, `carried` [directions, streams, width] is their sum before it.
    """
    totals = values.cumsum(2)
    bases = torch.cat([-carried[:, :, None], torch.zeros_like(carried)[:, :, None], totals], 2)
    firsts = torch.arange(values.shape[2], device=values.device) + 1 - read
    return totals - bases.gather(2, (firsts.clamp(min=-1) + 1)[..., None].expand_as(values))


class ImitationStage(LanguageStage):
    def _training_text(self, *roles: str) -> Corpus:
        own = self.settings.imitation
        assert own.teacher is not None
        self._teacher = find_named(own.teacher, self.context.cache)
        depth = len(self._teacher.load().widths)
        if (layer := own.layer or depth) > depth:
            raise BranchFitError(f"imitation.layer asks for layer {layer}: the teacher has layers 1 to {depth}")
        self._selection = LayerSelection((layer - 1,))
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

    def _trainee(self, objective: Objective, stop_signal: StopSignal) -> LanguageSteps:
        log.info(f"The teacher reads {len(self._pool):,} texts")
        states = teacher_states(self._teacher, self._selection, self._pool, self.context, stop_signal)
        student, teacher = self._start.tokenizer, self._teacher
        # Whatever the precision, so that a run resumes with the same targets on another machine.
        key = digest(digest(self._pool), student.fingerprint, teacher.fingerprint, self._selection[:2])
        entry = self.context.cache / "lessons" / key[:32]
        with self.context.ranks.global_zero_first():
            targets = build_teacher_targets(self._pool, self._whole, student, teacher.tokenizer, states, entry)
        return ImitationSteps(self.context, objective, self._train, targets)


def language_stage(setup: Setup) -> LanguageStage:
    """One that imitates, if the settings name a teacher."""
    return ImitationStage(setup) if setup.context.settings.imitation.teacher else LanguageStage(setup)
