"""The stage that a run's settings ask for."""

from branchfit.core.planning.setup import Setup
from branchfit.training.classifier.stage import ClassifierStage
from branchfit.training.language.imitation import ImitationStage
from branchfit.training.language.stage import LanguageStage
from branchfit.training.stage import Stage


def stage_of(setup: Setup) -> Stage:
    settings = setup.context.settings
    if not settings.trains_language_model:
        return ClassifierStage(setup)
    return ImitationStage(setup) if settings.imitation.teacher else LanguageStage(setup)
