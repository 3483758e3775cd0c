"""The lines of a text that its writer did not write: a form's headings, a signature, pasted code and logs.

They would make themes of their own, and name them.
"""

import heapq
import re
from collections import Counter
from collections.abc import Sequence
from itertools import chain, filterfalse

from branchfit.data.readers.rows import repeat_key
from branchfit.labelling.embedding import opening
from branchfit.text.tokenizer import Document

TEXTS_COUNTED = 2000
MIN_TEXTS = 5
MIN_SHARE = 0.02
# Of each field. It leaves the encoder enough to read after a long template.
CHARACTERS_READ = 10_000
# A line is pasted if this share of its characters is in paths, identifiers, versions and symbols.
PASTED_SHARE = 0.5

_PASTED_BLOCK = re.compile(
    r"^ {0,3}```.*?(?:```|\Z)|<details>.*?(?:</details>|\Z)|<!--.*?-->", re.DOTALL | re.MULTILINE
)
# A form's question, and the answer after it, are judged apart.
_AFTER_QUESTION = re.compile(r"(?<=:)[*_]* +|(?<=：)")
_LOGGED_TIME = re.compile(r"\d\d:\d\d:\d\d[.,]\d{3}")
_ASCII_RUN = re.compile(r"[!-~]+")
# Words, with the marks that hasty writers leave between them, or a number such as a price.
_WRITTEN = re.compile(r"[A-Za-z]*(?:(?:['&/,!?-]|\.\.++)++[A-Za-z]+){0,3}|\d{1,4}(?:[.,:/-]\d{1,3})?[A-Za-z]{0,5}")
_AROUND_WORDS = "\"'()*,.:!?-$%"


def without_templates(documents: Sequence[Document]) -> list[Document]:
    """The opening of each. A field of one line stays as it is, and so does a text that has no other line."""
    with_lines = {document for document in documents if any("\n" in field for field in document)}
    counted = heapq.nsmallest(TEXTS_COUNTED, with_lines, key=lambda document: (repeat_key(document), document))
    counts = Counter(part for document in counted for part in set(_parts("\n".join(chain(*map(_lines, document))))))
    shared = {part for part, count in counts.items() if count >= max(MIN_TEXTS, MIN_SHARE * len(counted))}

    def written(field: str) -> str:
        lines = _lines(field)
        if len(lines) < 2:
            return field
        outside_blocks = _lines(_PASTED_BLOCK.sub("\n", field[:CHARACTERS_READ]))
        kept = [part for line in outside_blocks if not _is_pasted(line) for part in _parts(line) if part not in shared]
        return field if kept == _parts("\n".join(lines)) else "\n".join(filterfalse(_is_pasted, kept))

    def shortened(document: Document) -> Document:
        fields = tuple(map(written, document))
        return fields if any(map(str.strip, fields)) else document

    return [opening(shortened(document)) for document in documents]


def _lines(field: str) -> list[str]:
    return list(filter(None, map(str.strip, field[:CHARACTERS_READ].splitlines())))


def _parts(text: str) -> list[str]:
    return _lines(_AFTER_QUESTION.sub("\n", text))


def _is_pasted(line: str) -> bool:
    if _LOGGED_TIME.search(line):
        return True
    code = [run for run in _ASCII_RUN.findall(line) if not _WRITTEN.fullmatch(run.strip(_AROUND_WORDS))]
    return sum(map(len, code)) >= PASTED_SHARE * len("".join(line.split()))
