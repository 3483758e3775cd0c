"""CSV and TSV, with every cell taken as a string and the number of fields checked."""

import csv
import re
from collections import deque
from collections.abc import Iterator, Sequence
from itertools import chain, islice
from typing import NamedTuple

from branchfit.data.readers.records import Record, column_key, distinct
from branchfit.errors import BranchFitError

_SEPARATORS = ",;\t|"
LINES_ABOVE_HEADER = 20
# A longer line is a text, and splitting all of it at each separator in turn would take seconds.
_LONGEST_HEADER = 1_000_000

csv.field_size_limit(2**31 - 1)


class _Header(NamedTuple):
    line: int
    separator: str
    names: list[str]
    spaced: bool
    """Whether a space follows each separator, as when the file was typed by hand."""


def read_delimited(name: str, lines: Iterator[str], wanted: Sequence[str], usual: str) -> Iterator[Record]:
    top = list(islice(lines, LINES_ABOVE_HEADER))
    header = _find_header([line[:_LONGEST_HEADER] for line in top], wanted, usual)
    if header is None:
        return
    check_header(header.names, wanted, f"{name} line {header.line}")
    width, columns = len(header.names), distinct(header.names)
    for number, cells in _split_rows(name, chain(top[header.line :], lines), header):
        place = f"{name} line {number}"
        if not any(map(str.strip, cells)):
            yield Record(place, {})
        elif cells == header.names and width > 1:
            continue  # Exports that were pasted together repeat their header.
        elif any(map(str.strip, cells[width:])) or any(header.names[len(cells) :]):
            raise BranchFitError(
                f"{place} has {len(cells)} fields, and the header has {width}: "
                f"put double quotes around a text that holds {header.separator!r} or a line break"
            )
        elif not header.names[-1] and any(map(str.strip, cells[_named_width(header.names) :])):
            raise BranchFitError(f"{place} has a value past the last named column: quote its text, or name the column")
        else:
            yield Record(place, dict(zip(columns, cells, strict=False)))


def check_header(names: list[str], wanted: Sequence[str], place: str) -> None:
    keys = list(map(column_key, names))
    for column in wanted:
        if keys.count(column_key(column)) > 1 and names.count(column) != 1:
            raise BranchFitError(f"{place} has two columns named {column!r}: rename one")


def _named_width(names: list[str]) -> int:
    return max((index for index, name in enumerate(names, 1) if name), default=0)


def _find_header(top: list[str], wanted: Sequence[str], usual: str) -> _Header | None:
    """The first line that names the most wanted columns. That settles the separator, with no sniffing."""
    declared = re.fullmatch(r'"?sep=(.)"?\s*', top[0]) if top else None
    separators = declared[1] if declared else usual + _SEPARATORS
    candidates = []
    for number, line in enumerate(top, 1):
        if line.strip(_SEPARATORS + " \n") and not (declared and number == 1):
            for separator in separators:
                names = [name.strip() for name in next(csv.reader([line], delimiter=separator, skipinitialspace=True))]
                spaced = 0 < line.count(separator) == line.count(separator + " ")
                candidates.append(_Header(number, separator, names, spaced))
    keys = set(map(column_key, wanted))

    def merit(header: _Header) -> tuple[int, int, int]:
        return len(keys & set(map(column_key, header.names))), -header.line, len(header.names)

    return max(candidates, key=merit, default=None)


def _split_rows(name: str, lines: Iterator[str], header: _Header) -> Iterator[tuple[int, list[str]]]:
    """Each row's first line number, and its cells."""
    number = header.line + 1
    put_back: deque[str] = deque()
    taken: list[str] = []

    def next_line() -> str | None:
        if (line := put_back.popleft() if put_back else next(lines, None)) is not None:
            taken.append(line)
        return line

    reader = csv.reader(iter(next_line, None), delimiter=header.separator, skipinitialspace=header.spaced, strict=True)
    while True:
        taken.clear()
        try:
            cells = next(reader, [])
        except csv.Error:
            cells = None
        if not taken:
            return
        # Many TSV files quote nothing, so a quote in a line that is a whole row must not swallow the next rows.
        if header.separator == "\t" and taken[0].count("\t") == len(header.names) - 1:
            if cells is None or len(cells) != len(header.names):
                cells = taken[0].removesuffix("\n").split("\t")
                put_back.extendleft(reversed(taken[1:]))
                del taken[1:]
                reader = csv.reader(iter(next_line, None), reader.dialect)
            elif taken[1:] and header.names[1:] and all(line.count("\t") == len(cells) - 1 for line in taken):
                raise BranchFitError(
                    f"{name} lines {number} to {number + len(taken) - 1} may be one row with a quoted cell, or several "
                    "with stray quotes: take those quotes or tabs out, or save the file as CSV"
                )
        if cells is None:
            raise BranchFitError(
                f"{name} line {number} opens a quote that does not close at the end of its cell: "
                'put the whole cell in double quotes, and write each quote inside it as ""'
            )
        yield number, cells
        number += len(taken)
