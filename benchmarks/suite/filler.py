"""Texts whose deciding words come late, as after a form's template."""

import hashlib
from dataclasses import replace
from itertools import cycle, islice

from benchmarks.suite.cells import Cell, Row

_SENTENCES = (
    "This message was sent through the form on our website.",
    "The reference number is printed at the top of the page.",
    "Our office is open from nine until five on weekdays.",
    "Fields that are marked with a star have to be filled in.",
    "A copy has been sent to the address in your account.",
    "The following text was entered in the second box.",
    "Messages are kept for twelve months and then deleted.",
    "The sender chose the general category from the list.",
    "No file was attached when the form was submitted.",
    "Replies go to the team that handles this region.",
    "The time zone was taken from the browser's settings.",
    "Personal details are processed under the published policy.",
    "This line was added automatically by the mail system.",
    "The language of the page was set to English.",
    "Earlier entries are listed under the history tab.",
    "The session began on a desktop computer.",
)


def after_filler(text: str, words: int) -> str:
    """Each text has its own choice and order of the sentences, so that they are no constant prefix."""
    sentences = sorted(_SENTENCES, key=lambda sentence: hashlib.sha256(f"{sentence} {text}".encode()).digest())
    return " ".join([*islice(cycle(" ".join(sentences).split()), words), text])


def with_filler(cell: Cell, words: int) -> Cell:
    labelled, scored = (
        [Row(after_filler(row.text, words), row.label) for row in rows] for rows in (cell.labelled, cell.scored)
    )
    unlabelled = [after_filler(text, words) for text in cell.unlabelled]
    return replace(cell, labelled=labelled, unlabelled=unlabelled, scored=scored)
