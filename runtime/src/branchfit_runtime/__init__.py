"""Predict and explain with the file that `branchfit export` wrote. Only the names in `__all__` are public.

BranchFiT holds this package too, as `branchfit.runtime`, so its modules import each other by relative names.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from .errors import BranchFitError

if TYPE_CHECKING:
    from .classifier import Classifier, load
    from .explanation import Explanation, Passage, Token

__all__ = ["BranchFitError", "Classifier", "Explanation", "Passage", "Token", "load"]


def __getattr__(name: str) -> Any:
    """Imported on first use, so that BranchFiT's command line starts without NumPy."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    home = ".classifier" if name in ("Classifier", "load") else ".explanation"
    return getattr(import_module(home, __name__), name)
