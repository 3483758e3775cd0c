"""Predict and explain with the file that `branchfit export` wrote. Only the names in `__all__` are public."""

from branchfit_runtime.classifier import Classifier, load
from branchfit_runtime.errors import BranchFitError
from branchfit_runtime.explanation import Explanation, Passage, Token

__all__ = ["BranchFitError", "Classifier", "Explanation", "Passage", "Token", "load"]
