"""The Lightning module of each stage. Importing it takes seconds, so only a run that trains under Lightning does."""

from branchfit.training.classifier.lightning import ClassifierDataModule, ClassifierModule
from branchfit.training.engine.module import StageModule
from branchfit.training.language.lightning import LanguageModelDataModule, LanguageModelModule
from branchfit.training.stage import Stage


def module_of(stage: Stage) -> StageModule:
    if stage.settings.trains_language_model:
        return LanguageModelModule(LanguageModelDataModule.of(stage))
    return ClassifierModule(ClassifierDataModule.of(stage))
