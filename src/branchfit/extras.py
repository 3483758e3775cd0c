"""Libraries that come with an extra, imported when they are first needed."""

from importlib import import_module
from typing import Any

from branchfit.errors import BranchFitError


def require(module: str, extra: str) -> Any:
    try:
        return import_module(module)
    except ModuleNotFoundError as error:
        raise BranchFitError(f"{error.name} is not installed: run pip install 'branchfit[{extra}]'") from None
