"""The one row reader, for training and for predicting."""

import hashlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple, TypeVar

from branchfit.console import log
from branchfit.data.records import Cell, Record, Source, column_key
from branchfit.errors import BranchFitError
from branchfit.text.tokenizer import Document

MAX_TEXT_CHARACTERS = 10_000_000
_CHUNK_CHARACTERS, _CHARACTERS_A_ROW_WEIGHS = 2_000_000, 100

T = TypeVar("T")


class Row(NamedTuple):
    document: Document
    values: tuple[Cell, ...]
    """The cells of the other columns asked for, such as labels."""
    record: Record


class Rows:
    """Streams a source's rows in order. Wholly empty ones are skipped, and counted in `blank`."""

    def __init__(self, source: Source, text: Sequence[str], others: Sequence[str] = ()) -> None:
        self.source, self.text, self.others = source, tuple(text), tuple(others)
        self.blank = 0

    def __iter__(self) -> Iterator[Row]:
        self.blank = found = 0
        for record in self.source.records(self.text + self.others):
            if not any(cell.strip() if isinstance(cell, str) else cell for cell in record.cells.values()):
                self.blank += 1
                continue
            found += 1
            document = tuple(_text(record, column) for column in self.text)
            yield Row(document, tuple(_cell(record, column, "label") for column in self.others), record)
        if self.blank and found:
            log.info(f"Empty rows skipped in {self.source.name}: {self.blank:,}")
        if not found:
            raise BranchFitError(f"{self.source.name} has no rows: give a file with at least one text")


def chunks(items: Iterable[T], document_of: Callable[[T], Document]) -> Iterator[list[T]]:
    """Runs of items with enough text to batch well, and little enough to keep memory flat."""
    chunk: list[T] = []
    size = 0
    for item in items:
        chunk.append(item)
        size += sum(map(len, document_of(item))) + _CHARACTERS_A_ROW_WEIGHS
        if size >= _CHUNK_CHARACTERS:
            yield chunk
            chunk, size = [], 0
    if chunk:
        yield chunk


def repeat_key(document: Document) -> int:
    """Equal for texts that differ only in case or spacing."""
    folded = "\0".join(" ".join(field.split()).casefold() for field in document)
    return int.from_bytes(hashlib.blake2b(folded.encode(), digest_size=8).digest(), "little")


def checked_text(text: str, place: str) -> str:
    if len(text) > MAX_TEXT_CHARACTERS:
        raise BranchFitError(f"{place} is over the limit of {MAX_TEXT_CHARACTERS:,} characters for a text: split it")
    # Half an emoji, left by cutting UTF-16 text short, is valid JSON but cannot be encoded.
    return text if text.isascii() else text.encode("utf-8", "replace").decode()


def _text(record: Record, column: str) -> str:
    cell = _cell(record, column, "text")
    if not isinstance(cell, str):
        raise BranchFitError(f"{record.place}: column {column!r} holds a list, where one text is needed")
    return checked_text(cell, record.place)


def _cell(record: Record, column: str, role: str) -> Cell:
    if column in record.cells:
        return record.cells[column]
    alike = [name for name in record.cells if column_key(name) == column_key(column)]
    if len(alike) == 1:
        return record.cells[alike[0]]
    present = ", ".join(repr(name[:40]) for name in list(record.cells)[:12])
    raise BranchFitError(
        f"{record.place} has no column {column!r}, only {present}: "
        f"name the right one with data.{role}=NAME (--{role} NAME outside training)"
    )
