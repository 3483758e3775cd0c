"""The classifier, as a Lightning module and its data module."""

from branchfit.core.head_steps import HeadSteps
from branchfit.training.classifier.validation import validation_scores
from branchfit.training.engine.data import Batches, StageDataModule
from branchfit.training.engine.module import StageModule


class ClassifierDataModule(StageDataModule):
    """Labelled rows, with their held-out rows or folds."""

    stages = ("classifier",)

    def val_dataloader(self) -> Batches:
        """One batch, which is the split's name: scores are those of heads calibrated on the whole of it."""
        return Batches(int(self.module.validates), lambda: iter(["validation"]))


class ClassifierModule(StageModule):
    """Any number of heads on one encoder. If the schedule has adapters, they train first, each in a phase."""

    @property
    def validates(self) -> bool:  # type: ignore[override]
        return isinstance(self.steps, HeadSteps)

    @property
    def checkpoint_folder(self) -> str:  # type: ignore[override]
        return "" if self.validates else "adapter"

    def validation_step(self, batch: str, batch_idx: int) -> None:
        assert isinstance(self.steps, HeadSteps)
        with self.scoring():
            self.validation_scores = validation_scores(self.steps.trained_heads, self.steps.ranks)

    def on_validation_epoch_end(self) -> None:
        self.log_validation(self.validation_scores)
