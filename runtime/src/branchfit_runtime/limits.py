"""What is refused before a text is explained."""

from collections.abc import Sequence

from .errors import BranchFitError
from .relevance import unknown_label

MAX_CONTRIBUTIONS = 2_000_000
"""Tokens times labels, for one text."""


def refuse_if_unanswerable(n_tokens: int, asked: Sequence[str], labels: Sequence[str]) -> None:
    """`asked` are the labels to explain, and `labels` all that the head has."""
    problem = unknown_label(asked, labels)
    if problem:
        raise BranchFitError(problem)
    most = MAX_CONTRIBUTIONS // len(labels)
    if n_tokens > most:
        raise BranchFitError(
            f"a text of {n_tokens:,} tokens is over this head's limit of {most:,} to explain: split it"
        )
