"""Pretraining and domain fine-tuning, as a Lightning module and its data module."""

from typing import Any

from branchfit.core.planning.setup import Setup
from branchfit.training.engine.data import Batches, StageDataModule
from branchfit.training.engine.module import StageModule
from branchfit.training.language.imitation import language_stage
from branchfit.training.language.scores import LanguageScores, ScoredWindow, ValidationWindows
from branchfit.training.language.stage import LanguageStage
from branchfit.training.language.steps import LanguageSteps


class LanguageModelDataModule(StageDataModule):
    """Text as parallel streams, read a window at a time. Give it `stage=pretrain` or `stage=finetune`."""

    stages = ("pretrain", "finetune")
    stage: LanguageStage

    def _read(self, setup: Setup) -> LanguageStage:
        return language_stage(setup)

    def val_dataloader(self) -> Any:
        """This rank's windows of the held-out text."""
        if self.stage.validation is None:
            return Batches(0, lambda: iter(()))
        return ValidationWindows(self.stage.validation, self.module.steps)


class LanguageModelModule(StageModule):
    """An LSTM or a hub model that learns to guess tokens. Its encoder is `steps.objective.encoder`."""

    steps: LanguageSteps

    def setup(self, stage: str) -> None:
        super().setup(stage)
        self.scores = LanguageScores(self.steps.objective.vocab_size)

    def validation_step(self, batch: ScoredWindow, batch_idx: int) -> None:
        """Add a window to the loss, the perplexity and the accuracy."""
        with self.scoring():
            self.scores.update(self.steps.objective, batch)

    def on_validation_epoch_end(self) -> None:
        with self.scoring():
            self.log_validation(self.scores.finish())
