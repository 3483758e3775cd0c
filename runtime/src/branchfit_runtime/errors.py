"""The one error that users are meant to see."""


class BranchFitError(ValueError):
    """A mistake in the input. Its message is one line that names the cause and the fix."""
