"""The one row reader, for training and for predicting."""

import hashlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import groupby
from typing import NamedTuple, TypeVar

from branchfit.console import log
from branchfit.data.readers.delimited import NAME_COLUMNS
from branchfit.data.readers.records import Record, Source, column_key
from branchfit.errors import BranchFitError
from branchfit.runtime.texts import checked_text
from branchfit.tasks.cell import Value
from branchfit.text.tokenizer import Document

_ROWS_TO_FIND_A_COLUMN = 1000
_CHUNK_CHARACTERS, _CHARACTERS_A_ROW_WEIGHS = 2_000_000, 100

T = TypeVar("T")


class Row(NamedTuple):
    document: Document
    values: tuple[Value, ...]
    """The cells of the other columns asked for, such as labels."""
    record: Record
    number: int
    """From 0, among the rows that are not blank, as `predict` counts them."""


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
        records = self.source.records(self.text, [column for column, _ in self._others])
        for _, own in groupby(records, lambda record: record.file):
            for row in self._of_one_file(own):
                yield Row(*row, found)
                found += 1
        if self.blank and found:
            log.info(f"Empty rows skipped in {self.source.name}: {self.blank:,}")
        if not found:
            raise BranchFitError(f"{self.source.name} has no rows: give a file with at least one text")

    def _of_one_file(self, records: Iterable[Record]) -> Iterator[tuple[Document, tuple[Value, ...], Record]]:
        """JSON writers leave out an empty field, so there a column is only missing if the first rows all lack it."""
        columns = unseen = [*((column, "text") for column in self.text), *self._others]
        first, searched = None, 0
        for record in records:
            if not record.cells:
                self.blank += 1
                continue
            cells = [find_cell(record, column) for column, _ in columns]
            if unseen:
                unseen = [own for own, cell in zip(columns, cells, strict=True) if cell is None and own in unseen]
                if not (record.unusable and all(role != "text" for _, role in unseen)):
                    first, searched = first or record, searched + 1
                    if not record.sparse or searched > _ROWS_TO_FIND_A_COLUMN:
                        _refuse_missing(first, unseen, len(columns))
            values = ["" if cell is None else cell for cell in cells]
            document = tuple(_text(record, column, cell) for column, cell in zip(self.text, values, strict=False))
            yield document, tuple(values[len(self.text) :]), record
        if first:
            _refuse_missing(first, unseen, len(columns))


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


def _text(record: Record, column: str, cell: Value) -> str:
    if not isinstance(cell, str):
        raise BranchFitError(f"{record.place}: column {column!r} holds a list or an object, where one text is needed")
    return checked_text(str(cell), record.place)


def find_cell(record: Record, column: str) -> Value | None:
    if column in record.cells:
        return record.cells[column]
    alike = [name for name in record.cells if column_key(name) == column_key(column)]
    if len(alike) > 1:
        raise BranchFitError(f"{record.place} has two columns named {column!r}: rename one")
    return record.cells[alike[0]] if alike else None


def _refuse_missing(record: Record, missing: Sequence[tuple[str, str]], wanted: int) -> None:
    """`missing` holds columns with their roles."""
    if not missing:
        return
    names = " or ".join(repr(column) for column, _ in missing)
    present = ", ".join(repr(name[:40]) for name in list(record.cells)[:12])
    fixes = dict.fromkeys(f"data.{role}=NAME" + ("" if role == "group" else f" (--{role} NAME)") for _, role in missing)
    headless = f". If the file has no header, {NAME_COLUMNS}" if len(missing) == wanted and not record.sparse else ""
    raise BranchFitError(
        f"{record.place} has no column {names}, only {present}: choose with {' and '.join(fixes)}{headless}"
    )
