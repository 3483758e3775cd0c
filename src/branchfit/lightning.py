"""The three stages as Lightning modules, each with its data module, for a `Trainer` of your own."""

from branchfit.training.classifier.lightning import ClassifierDataModule, ClassifierModule
from branchfit.training.language.lightning import LanguageModelDataModule, LanguageModelModule

__all__ = ["ClassifierDataModule", "ClassifierModule", "LanguageModelDataModule", "LanguageModelModule"]
