"""`stage=classifier`: the core's steps under Lightning, with states on disk and the model in a folder."""

from collections.abc import Iterator
from pathlib import Path

from branchfit.core.learner import Learner
from branchfit.core.planning.plan import make_plan
from branchfit.core.planning.setup import Setup
from branchfit.core.steps import Steps
from branchfit.data.corpus import tokenise
from branchfit.distributed.stop_signal import StopSignal
from branchfit.files import digest
from branchfit.run.outcome import History, Outcome
from branchfit.store.encoder import SavedEncoder
from branchfit.store.head import save_heads
from branchfit.training.engine.memory import keep_freed_memory
from branchfit.training.stage import Stage
from branchfit.training.states import DiskStore


class ClassifierStage(Stage):
    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        plan = make_plan(setup)
        corpus = tokenise(lambda: plan.documents, digest(plan.documents), plan.start.tokenizer, self.context.cache)
        self.learner = Learner(plan, corpus)

    def steps(self, stop_signal: StopSignal, scratch: Path) -> Iterator[Steps]:
        if not self.settings.caches_states and self.context.compute.device.type == "cpu":
            keep_freed_memory()
        return self.learner.steps(DiskStore(stop_signal, scratch))

    def calibrate(self) -> None:
        self.learner.finish()

    def save(self, folder: Path) -> None:
        frozen = self.learner.frozen_encoder
        if frozen and self.settings.save.encoder:
            frozen.copy_to(folder / "encoder")
        encoder = frozen or self.learner.save_trained_encoder(folder / "encoder")
        save_heads(folder, self.learner.saved_heads(encoder))

    def score(self, folder: Path, history: History) -> Outcome:
        outcome = self.learner.score(self.learner.frozen_encoder or SavedEncoder(folder / "encoder"))
        self.context = self.learner.reader.context
        self.frozen_encoder = self.learner.reader.encoder
        return outcome
