"""CSV and TSV, with every cell taken as a string and the number of fields checked."""

import csv
import re
from collections import deque
from collections.abc import Iterator, Sequence
from itertools import chain
from typing import NamedTuple

from branchfit.data.readers.exports import fasttext_cell
from branchfit.data.readers.limits import MAX_ROW_BYTES, AnyPath, size_in_bytes
from branchfit.data.readers.lines import text_lines, top_lines
from branchfit.data.readers.records import ReadOptions, Record, column_key, distinct
from branchfit.errors import BranchFitError

_SEPARATORS = ",;\t|"
LINES_ABOVE_HEADER = 20
NAME_COLUMNS = "name its columns in order, as with data.columns=[label,text] (--columns label,text)"
# A longer line is a text, and splitting all of it at each separator in turn would take seconds.
_LONGEST_HEADER = 1_000_000

csv.field_size_limit(2**31 - 1)


class _Header(NamedTuple):
    line: int
    separator: str
    names: list[str]
    spaced: bool
    """Whether a space follows each separator, as when the file was typed by hand."""


def read_delimited(path: AnyPath, wanted: Sequence[str], options: ReadOptions, usual: str) -> Iterator[Record]:
    """`usual` is the format's own separator."""
    name = str(path)
    given = options.columns
    lines = text_lines(path, options)
    top = top_lines(lines, LINES_ABOVE_HEADER)
    opening = [line[:_LONGEST_HEADER] for line in top]
    header = _given_header(opening, given, usual) if given else _find_header(opening, wanted, usual)
    if header is None:
        return
    if not given:
        refuse_if_headless(name, list(csv.reader(opening[header.line - 1 :], delimiter=header.separator)), wanted)
    check_header(header.names, wanted, f"{name} line {header.line}")
    width, columns = len(header.names), distinct(header.names)
    for number, cells in _split_rows(name, chain(top[header.line :], lines), header):
        place = f"{name} line {number}"
        if not any(map(str.strip, cells)):
            yield Record(place, {})
        elif cells == header.names and (width > 1 or number == 1):
            continue  # Exports that were pasted together repeat their header.
        elif any(map(str.strip, cells[width:])) or any(header.names[len(cells) :]):
            raise BranchFitError(
                f"{place} has {len(cells)} fields, and {'data.columns' if given else 'the header'} has {width}: "
                f"put double quotes around a text that holds {header.separator!r} or a line break"
            )
        elif not header.names[-1] and any(map(str.strip, cells[_named_width(header.names) :])):
            raise BranchFitError(f"{place} has a value past the last named column: quote its text, or name the column")
        else:
            # Flair and fastText, whose files have no header, mark the labels instead.
            values = map(fasttext_cell, cells) if given else cells
            yield Record(place, dict(zip(columns, values, strict=False)), separator=header.separator)


def check_header(names: list[str], wanted: Sequence[str], place: str) -> None:
    keys = list(map(column_key, names))
    for column in wanted:
        if keys.count(column_key(column)) > 1 and names.count(column) != 1:
            raise BranchFitError(f"{place} has two columns named {column!r}: rename one")


def refuse_if_headless(name: str, rows: Sequence[Sequence[str]], wanted: Sequence[str]) -> None:
    """A label comes again further down its column, where a column's name would not."""
    first, *others = rows
    if set(map(column_key, wanted)).isdisjoint(map(column_key, first)) and any(
        one.strip() and one == other for row in others if row != first for one, other in zip(first, row, strict=False)
    ):
        shown = ", ".join(repr(cell[:40]) for cell in first[:5])
        raise BranchFitError(f"the header of {name} is missing, as it starts with the row {shown}: {NAME_COLUMNS}")


def _named_width(names: list[str]) -> int:
    return max((index for index, name in enumerate(names, 1) if name), default=0)


def _declared_separator(top: list[str]) -> str | None:
    declared = re.fullmatch(r'"?sep=(.)"?\s*', top[0]) if top else None
    return declared[1] if declared else None


def _given_header(top: list[str], names: Sequence[str], usual: str) -> _Header:
    """The separator is the one that gives the most rows of that many cells."""

    def fitting_rows(separator: str) -> tuple[int, int]:
        widths = list(map(len, csv.reader(top, delimiter=separator)))
        return widths.count(len(names)), sum(width > 1 for width in widths)

    declared = _declared_separator(top)
    separator = declared or (max(usual + _SEPARATORS, key=fitting_rows) if names[1:] else usual)
    spaced = all(line.count(separator) == line.count(separator + " ") for line in top)
    return _Header(int(bool(declared)), separator, list(names), spaced)


def _find_header(top: list[str], wanted: Sequence[str], usual: str) -> _Header | None:
    """The first line that names the most wanted columns. That settles the separator, with no sniffing."""
    declared = _declared_separator(top)
    separators = declared or usual + _SEPARATORS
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
    continued_bytes = 0

    def next_line() -> str | None:
        nonlocal continued_bytes
        continued_bytes = continued_bytes + size_in_bytes(taken[-1]) if taken else 0
        # To the reader the file ends here, inside the quote that has run on for so long.
        if continued_bytes > MAX_ROW_BYTES:
            return None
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
            within = f" within {MAX_ROW_BYTES // 10**6} MB" if continued_bytes > MAX_ROW_BYTES else ""
            raise BranchFitError(
                f"{name} line {number} opens a quote that does not close at the end of its cell{within}: "
                'put the whole cell in double quotes, and write each quote inside it as ""'
            )
        yield number, cells
        number += len(taken)
