"""The one row reader, for training and for predicting."""

import hashlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple, TypeVar

from branchfit.console import log
from branchfit.data.readers.records import Record, Source, column_key
from branchfit.errors import BranchFitError
from branchfit.tasks.cell import Cell
from branchfit.text.tokenizer import Document

MAX_TEXT_CHARACTERS = 10_000_000
_ROWS_TO_FIND_A_COLUMN = 1000
_CHUNK_CHARACTERS, _CHARACTERS_A_ROW_WEIGHS = 2_000_000, 100

T = TypeVar("T")


class Row(NamedTuple):
    document: Document
    values: tuple[Cell, ...]
    """The cells of the other columns asked for, such as labels."""
    record: Record


class Rows:
    """Streams a source's rows in order. Wholly empty ones are skipped, and counted in `blank`."""

    def __init__(
        self, source: Source, text: Sequence[str], label: Sequence[str] = (), group: str | None = None
    ) -> None:
        self.source, self.text = source, tuple(text)
        self._others = [*((column, "label") for column in label), *([(group, "group")] if group else [])]
        self.blank = 0

    def __iter__(self) -> Iterator[Row]:
        self.blank = found = 0
        # JSON writers leave out an empty field, so a column is only missing if the first rows all lack it.
        columns = [*((column, "text") for column in self.text), *self._others]
        unseen: dict[tuple[str, str], Record | None] = dict.fromkeys(columns)
        for record in self.source.records([column for column, _ in columns]):
            if not record.cells:
                self.blank += 1
                continue
            found += 1
            cells = [find_cell(record, column) for column, _ in columns]
            # A table's rows all have its columns, so one file of several that lacks the text is a mistake.
            if not record.sparse and all(cell is None for cell in cells[: len(self.text)]):
                _refuse_missing({columns[0]: record})
            if unseen:
                lacking = {column for column, cell in zip(columns, cells, strict=True) if cell is None}
                unseen = {column: first or record for column, first in unseen.items() if column in lacking}
                if found > _ROWS_TO_FIND_A_COLUMN:
                    _refuse_missing(unseen)
            values = ["" if cell is None else cell for cell in cells]
            document = tuple(_text(record, column, cell) for column, cell in zip(self.text, values, strict=False))
            yield Row(document, tuple(values[len(self.text) :]), record)
        if found:
            _refuse_missing(unseen)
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


def _text(record: Record, column: str, cell: Cell) -> str:
    if not isinstance(cell, str):
        raise BranchFitError(f"{record.place}: column {column!r} holds a list, where one text is needed")
    return checked_text(cell, record.place)


def find_cell(record: Record, column: str) -> Cell | None:
    if column in record.cells:
        return record.cells[column]
    alike = [name for name in record.cells if column_key(name) == column_key(column)]
    if len(alike) > 1:
        raise BranchFitError(f"{record.place} has two columns named {column!r}: rename one")
    return record.cells[alike[0]] if alike else None


def _refuse_missing(unseen: dict[tuple[str, str], Record | None]) -> None:
    for (column, role), record in unseen.items():
        assert record is not None
        present = ", ".join(repr(name[:40]) for name in list(record.cells)[:12])
        raise BranchFitError(
            f"{record.place} has no column {column!r}, only {present}: "
            f"name the right one with data.{role}=NAME"
            + ("" if role == "group" else f" (--{role} NAME in fit and the other commands)")
        )
