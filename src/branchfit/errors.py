"""The one error that users are meant to see."""

from collections.abc import Sequence

from branchfit.runtime.errors import BranchFitError

__all__ = ["BranchFitError", "listing"]


def listing(names: Sequence[str], most: int = 5) -> str:
    """For a message: 'a', 'b' or 3 more."""
    shown = [repr(name[:40]) for name in names[:most]] + ([f"{len(names) - most:,} more"] if names[most:] else [])
    return " or ".join(filter(None, [", ".join(shown[:-1]), shown[-1]]))
