"""The one error that users are meant to see."""

from collections.abc import Sequence


class BranchFitError(ValueError):
    """A mistake in the input. Its message is one line that names the cause and the fix."""


def listing(names: Sequence[str], most: int = 5) -> str:
    """For a message: 'a', 'b' or 3 more."""
    shown = [repr(name[:40]) for name in names[:most]] + ([f"{len(names) - most:,} more"] if names[most:] else [])
    return " or ".join(filter(None, [", ".join(shown[:-1]), shown[-1]]))
