"""Rows as CSV that is safe to open: a file's own columns, and then some that are added."""

import csv
import io
import re
from collections.abc import Iterable, Mapping
from typing import BinaryIO, Self

from branchfit.console import log, printable
from branchfit.data.readers.records import Record, column_key
from branchfit.tasks.cell import Literal, as_json, as_value

_FORMULA = re.compile(r"[\t\r]|\s*[=+\-@＝＋－＠]")
_NUMBER = re.compile(r"[+-]?\d*[.,]?\d+([eE][+-]?\d+)?")


class SpreadsheetWriter:
    def __init__(self, stream: BinaryIO, separator: str = ",", for_excel: bool = False) -> None:
        """Excel needs a byte-order mark and, where it splits on semicolons, decimal commas."""
        self._on_terminal, self._decimal_comma = stream.isatty(), for_excel and separator == ";"
        self._text = io.TextIOWrapper(stream, "utf-8", errors="replace", newline="")
        self._text.write("\ufeff" * for_excel)
        # Every text is quoted, so that a spreadsheet that splits on another separator finds no formula inside one.
        self._writer = csv.writer(self._text, delimiter=separator, quoting=csv.QUOTE_NONNUMERIC)
        self._columns: list[str] | None = None
        self._known: set[str] = set()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self._text.detach()

    def write(self, record: Record, added: Mapping[str, object]) -> None:
        """The first record sets the columns."""
        if self._columns is None:
            self._columns, self._known = list(record.cells), set(record.cells)
            self._write_row([*self._columns, *(unused_name(name, self._known) for name in added)])
        for column in record.cells.keys() - self._known:
            log.warning(f"{record.place} adds the column {column!r}, which CSV leaves out: write JSON lines")
            self._known.add(column)
        self._write_row([*(record.cells.get(column, "") for column in self._columns), *added.values()])

    def _write_row(self, cells: Iterable[object]) -> None:
        self._writer.writerow(map(self._inert, cells))

    def _inert(self, cell: object) -> object:
        """A spreadsheet runs a cell that starts like a formula, unless an apostrophe comes first."""
        if self._decimal_comma and isinstance(cell, float | Literal):
            return _DecimalComma(cell) if isinstance(cell, float) else cell.replace(".", ",")
        if isinstance(cell, list | dict):
            cell = as_json(as_value(cell))
        if not isinstance(cell, str):
            return cell
        cell = f"'{cell}" if _FORMULA.match(cell) and not _NUMBER.fullmatch(cell) else cell
        return printable(cell) if self._on_terminal else cell


class _DecimalComma(float):
    """Still a number, so that the writer leaves it unquoted."""

    def __str__(self) -> str:
        return repr(float(self)).replace(".", ",")


def unused_name(name: str, taken: Iterable[str]) -> str:
    keys = set(map(column_key, taken))
    while column_key(name) in keys:
        name += "_new"
    return name
