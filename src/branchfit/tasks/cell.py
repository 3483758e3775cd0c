"""What a task makes its labels from."""

Cell = str | list[str]
"""A cell as written. A missing one is the empty string."""
