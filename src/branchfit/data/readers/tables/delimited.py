"""CSV and TSV, with every cell taken as a string and the number of fields checked."""

import csv
import re
from collections import deque
from collections.abc import Iterator, Sequence
from itertools import chain
from typing import NamedTuple

from branchfit.data.readers.exports import fasttext_cell
from branchfit.data.readers.limits import LINES_ABOVE_HEADER, MAX_ROW_BYTES, AnyPath, size_in_bytes
from branchfit.data.readers.lines import text_lines, top_lines
from branchfit.data.readers.records import ReadOptions, Record, Wanted, column_key, distinct, repeated
from branchfit.data.readers.signatures import SEPARATORS
from branchfit.data.readers.tables.footers import above_footer
from branchfit.data.readers.tables.headers import Line, below_header, refuse_if_headless
from branchfit.errors import BranchFitError

# A longer line is a text, and splitting all of it at each separator in turn would take seconds.
_LONGEST_HEADER = 1_000_000

csv.field_size_limit(2**31 - 1)


class _Header(NamedTuple):
    line: int
    """Its last one, since a quoted name may hold line breaks."""
    separator: str
    names: list[str]
    spaced: bool
    """Whether a space follows each separator, as when the file was typed by hand."""


def read_delimited(path: AnyPath, wanted: Wanted, options: ReadOptions, usual: str) -> Iterator[Record]:
    """`usual` is the format's own separator."""
    name = str(path)
    given = options.columns
    lines = text_lines(path, options)
    top = top_lines(lines, LINES_ABOVE_HEADER)
    opening = [line[:_LONGEST_HEADER] for line in top]
    header = _given_header(opening, given, usual) if given else _find_header(opening, wanted.columns, usual)
    if header is None:
        return
    names = header.names
    # Exports that were pasted together repeat their header.
    rows: Iterator[Line] = (
        row
        for row in _split_rows(name, chain(top[header.line :], lines), header)
        if row.cells != header.names or (len(row.cells) == 1 and row.number > 1)
    )
    if not given:
        below = csv.reader(opening[header.line :], delimiter=header.separator)
        refuse_if_headless(name, [names, *below], wanted.columns)
        names, rows = below_header(names, rows)
    columns = distinct(names)
    repeats = repeated(names)
    for row in above_footer(names, rows, wanted.text):
        place = f"{name} line {row.number}"
        if row.is_blank or (row.remark and row.remark.skips):
            yield Record(place, {}, remark=row.remark)
            continue
        _check_width(place, row.cells, names, header.separator, "data.columns" if given else "the header")
        # Flair and fastText, whose files have no header, mark the labels instead.
        cells = dict(zip(columns, map(fasttext_cell, row.cells) if given else row.cells, strict=False))
        yield Record(place, cells, separator=header.separator, remark=row.remark, repeats=repeats)


def _check_width(place: str, cells: list[str], names: list[str], separator: str, origin: str) -> None:
    """`origin` says where the names are from."""
    if len(cells) == len(names) and names[-1]:
        return
    mismatch = f"{place} has {len(cells)} field{'s' * (len(cells) > 1)}, and {origin} has {len(names)}"
    if any(map(str.strip, cells[len(names) :])):
        raise BranchFitError(f"{mismatch}: put double quotes around a text that holds {separator!r} or a line break")
    if any(names[len(cells) :]):
        raise BranchFitError(
            f"{mismatch}: delete the line if it is a note, write {separator!r} before each empty cell, "
            "or put double quotes around a text that holds a line break"
        )
    if any(map(str.strip, cells[_named_width(names) :])):
        raise BranchFitError(f"{place} has a value past the last named column: quote its text, or name the column")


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
    separator = declared or (max(usual + SEPARATORS, key=fitting_rows) if names[1:] else usual)
    spaced = all(line.count(separator) == line.count(separator + " ") for line in top)
    return _Header(int(bool(declared)), separator, list(names), spaced)


def _find_header(top: list[str], wanted: Sequence[str], usual: str) -> _Header | None:
    """The first line that names the most wanted columns. That settles the separator, with no sniffing."""
    declared = _declared_separator(top)
    separators = declared or usual + SEPARATORS
    candidates = []
    for number, line in enumerate(top, 1):
        if line.strip(SEPARATORS + " \n") and not (declared and number == 1):
            for separator in separators:
                names, height = _names(top[number - 1 :], separator)
                spaced = 0 < line.count(separator) == line.count(separator + " ")
                candidates.append(_Header(number + height - 1, separator, names, spaced))
    keys = set(map(column_key, wanted))

    def merit(header: _Header) -> tuple[int, int, int]:
        return len(keys & set(map(column_key, header.names))), -header.line, len(header.names)

    return max(candidates, key=merit, default=None)


def _names(lines: list[str], separator: str) -> tuple[list[str], int]:
    """Those of a header that starts at the first line, and how many lines it has."""
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True)
    try:
        return [name.strip() for name in next(reader)], reader.line_num
    except csv.Error:
        return [name.strip() for name in next(csv.reader(lines[:1], delimiter=separator, skipinitialspace=True))], 1


def _split_rows(name: str, lines: Iterator[str], header: _Header) -> Iterator[Line]:
    """Each row has the number of its first line."""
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
        yield Line(number, cells)
        number += len(taken)
