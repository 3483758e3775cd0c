"""Run one stage on this rank, from its settings to a finished folder."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING

from branchfit.core.context import Context
from branchfit.core.planning.setup import set_up
from branchfit.data.near_repeats import near_repeats
from branchfit.distributed.stop_signal import StopSignal
from branchfit.files import atomic, remove
from branchfit.inference.model import Model
from branchfit.reports.report import write_report
from branchfit.run.stop import Stop, Stopped
from branchfit.tracking.selection import check_trackers, tracking
from branchfit.tracking.tracker import Tracked, Tracker
from branchfit.training.classifier.stage import ClassifierStage
from branchfit.training.engine.checkpoints import keep_newest
from branchfit.training.language.imitation import language_stage
from branchfit.training.locating import find_folder
from branchfit.training.stage import Stage

if TYPE_CHECKING:
    from branchfit.training.engine.module import StageModule


class Run:
    def __init__(self, context: Context) -> None:
        """Find the inputs and the folder, and refuse a folder that belongs to another run."""
        self._setup = set_up(context)
        self._context = self._setup.context
        self._pretrained = self._setup.pretrained
        self.folder = find_folder(self._setup)

    def prepare(self) -> Stage:
        """Download, check and tokenise. Bad input fails here, before the folder is touched."""
        if self._context.settings.trains_language_model:
            return language_stage(self._setup)
        return ClassifierStage(self._setup)

    def complete(self, stop_signal: StopSignal) -> None:
        """Raises `Stopped` if the run has to end early."""
        # Here, since finding and preparing a run needs no Lightning.
        from branchfit.training.engine.loop import fit
        from branchfit.training.engine.named_callbacks import new_callbacks

        settings, ranks, folder = self._context.settings, self._context.ranks, self.folder
        if ranks.all_gather(folder.finished)[0]:
            return
        with ranks.global_zero_first():
            if ranks.is_global_zero:
                check_trackers(settings)
                new_callbacks(settings.callbacks)
            stage = self.prepare()
        with ExitStack() as stack:
            tracker, trial = Tracker(), settings.trial
            if trial:
                # Held until W&B's run is closed, which a late signal from its agent would cut short.
                stack.enter_context(stop_signal.listening(Stop.PRUNED, *[Stop.TERMINATE] * trial.pruned_by_sigterm))
            if ranks.is_global_zero:
                stack.enter_context(folder.claimed(self._has_repeats))
                tracker = stack.enter_context(
                    tracking(Tracked(settings, ranks.world_size, folder, self._pretrained, stop_signal))
                )
                stack.enter_context(self._noting_a_trials_stop())
            ranks.barrier_on_file(folder.path / "config.yaml")
            history = fit(_module_of(stage), folder, stop_signal, tracker)
            stage.calibrate()
            if ranks.is_global_zero:
                with atomic(folder.model) as scratch:
                    stage.save(scratch)
            ranks.barrier_on_file(folder.model)
            outcome = stage.score(folder.model, history)
            if ranks.is_global_zero:
                if settings.save.report:
                    write_report(folder, settings, history, outcome, lambda: self._open_model(stage))
                tracker.finish(outcome)
                folder.finish(outcome)
                keep_newest(folder.checkpoints, 1)
                remove(folder.scratch)
            ranks.barrier()

    def _has_repeats(self) -> bool:
        if not self._setup.has_labels:
            return False
        documents = [row.document for row in self._setup.inputs.table("train", self._context.settings.task)[0]]
        return len(set(near_repeats(documents))) < len(documents)

    def _open_model(self, stage: Stage) -> Model:
        shared = self._pretrained and not self._context.settings.save.encoder and self._pretrained.folder
        return Model(shared or self.folder.model, stage.context.compute, stage.context.cache, stage.frozen_encoder)

    @contextmanager
    def _noting_a_trials_stop(self) -> Iterator[None]:
        try:
            yield
        except Stopped as stopped:
            if trial := self._context.settings.trial:
                if trial.pruned_by_sigterm and stopped.reason is Stop.TERMINATE:
                    stopped.reason = Stop.PRUNED
                self.folder.note_stop(stopped.reason)
            raise


def _module_of(stage: Stage) -> "StageModule":
    from branchfit.training.classifier.lightning import ClassifierDataModule, ClassifierModule
    from branchfit.training.language.lightning import LanguageModelDataModule, LanguageModelModule

    if stage.settings.trains_language_model:
        return LanguageModelModule(LanguageModelDataModule.of(stage))
    return ClassifierModule(ClassifierDataModule.of(stage))
