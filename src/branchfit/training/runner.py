"""Run one stage on this rank, from its settings to a finished folder."""

from contextlib import ExitStack, closing

from branchfit.data.inputs import Inputs
from branchfit.files import atomic
from branchfit.store.encoder import find_encoder
from branchfit.training.checkpoints import keep_newest
from branchfit.training.classifier_stage import ClassifierStage
from branchfit.training.fit import fit
from branchfit.training.language_stage import LanguageStage
from branchfit.training.module import Context
from branchfit.training.run_folder import RunFolder
from branchfit.training.stage import Stage
from branchfit.training.starting_point import find_pretrained
from branchfit.training.stopping import StopWatch
from branchfit.training.tracking import TRACKERS, Tracker

STAGES: dict[str, type[Stage]] = {"pretrain": LanguageStage, "finetune": LanguageStage, "classifier": ClassifierStage}


class Run:
    def __init__(self, context: Context) -> None:
        """Find the inputs and the folder, and refuse a folder that belongs to another run."""
        self._context = context
        settings = context.settings
        self._inputs = Inputs(settings.data, STAGES[settings.stage].roles)
        self._pretrained = find_pretrained(settings)
        fingerprints = {f"data.{role}": value for role, value in self._inputs.fingerprints.items()}
        reading = []
        if self._pretrained:
            fingerprints["pretrained"] = self._pretrained.fingerprint
            reading.append(self._pretrained.folder)
        if settings.tokenizer.path:
            lender = find_encoder(settings.tokenizer.path)
            fingerprints["tokenizer.path"] = lender.tokenizer.fingerprint
            reading.append(lender.folder)
        self.folder = RunFolder(settings, fingerprints)
        self.folder.refuse_if_taken(reading)

    def prepare(self) -> Stage:
        """Download, check and tokenise. Bad input fails here, before the folder is touched."""
        return STAGES[self._context.settings.stage](self._context, self._inputs, self._pretrained)

    def complete(self, watch: StopWatch) -> None:
        """Raises `Stopped` if the run has to end early."""
        settings, ranks, folder = self._context.settings, self._context.ranks, self.folder
        if ranks.collect(folder.finished)[0]:
            return
        with ranks.leader_first():
            stage = self.prepare()
        with ExitStack() as stack:
            tracker = Tracker(settings, folder)
            if ranks.leads:
                stack.enter_context(folder.claimed())
                tracker = stack.enter_context(closing(TRACKERS[settings.logger.kind](settings, folder)))
            ranks.wait_to_see(folder.path / "config.yaml")
            history = fit(stage.module(watch), folder.checkpoints, watch, tracker)
            stage.settle()
            if ranks.leads:
                with atomic(folder.model) as scratch:
                    stage.save(scratch)
            ranks.wait_to_see(folder.model)
            outcome = stage.score(folder.model, history)
            if ranks.leads:
                tracker.finish(outcome)
                folder.finish(outcome.metrics, outcome.encoder, outcome.warnings)
                keep_newest(folder.checkpoints, 1)
            ranks.wait()
