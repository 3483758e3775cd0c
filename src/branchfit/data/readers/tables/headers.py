"""A table's header, and the further header rows that survey tools write beneath it."""

import re
from collections.abc import Iterator, Sequence
from itertools import chain, islice
from typing import NamedTuple

from branchfit.data.readers.limits import LINES_ABOVE_HEADER
from branchfit.data.readers.records import Remark, column_key
from branchfit.errors import BranchFitError

NAME_COLUMNS = "name its columns in order, as with data.columns=[label,text] (--columns label,text)"

_MOST_FURTHER_ROWS = 3
_ROWS_TO_COMPARE = 10
# Two odd cells can be "unknown" and "pending" in a real row.
_WORDS_TO_BE_SURE = 3
_NUMBER_OR_DATE = re.compile(r"\s*[-+$€£]?\d[\d\s.,:/TZ+%-]*(?:[AP]M)?\s*")
_WORD = re.compile(r"[^\W\d_]{2}")
_QUALTRICS_MARK = '{"ImportId":'
_CHOICE = "Response"
_OPEN_ANSWER = "Open-Ended Response"

_FURTHER_HEADER = Remark("further header rows are skipped", skips=True)
_MAYBE_HEADER = Remark(
    "rows that may be a further header, as they lack the numbers or dates of the rows below, are read as texts",
    "Delete any that is a header",
)


class Line(NamedTuple):
    """A row of the grid."""

    number: int
    cells: list[str]
    remark: Remark | None = None

    @property
    def is_blank(self) -> bool:
        return not any(map(str.strip, self.cells))


def refuse_if_headless(name: str, rows: Sequence[Sequence[str]], wanted: Sequence[str]) -> None:
    """A label comes again further down its column, where a column's name would not."""
    first, *others = rows
    if set(map(column_key, wanted)).isdisjoint(map(column_key, first)) and any(
        one.strip() and one == other for row in others if row != first for one, other in zip(first, row, strict=False)
    ):
        shown = ", ".join(repr(cell[:40]) for cell in first[:5])
        raise BranchFitError(f"the header of {name} is missing, as it starts with the row {shown}: {NAME_COLUMNS}")


def below_header(names: list[str], lines: Iterator[Line], merged_to: int = 0) -> tuple[list[str], Iterator[Line]]:
    """The columns' full names, and the lines with any further header rows marked.

    `merged_to` is the number of the last row that the header's merged cells reach.
    """
    top = list(islice(lines, LINES_ABOVE_HEADER))
    filled = [line for line in top if not line.is_blank]
    rows = [[cell.strip() for cell in line.cells] + [""] * (len(names) - len(line.cells)) for line in filled]
    count = sum(line.number <= merged_to for line in filled) or _further_rows(names, rows)
    headers = [line.cells for line in filled[:count]]
    doubted = filled[count].number if not count and _may_be_header(names, rows) else None

    def marked(line: Line) -> Line:
        # Exports that were pasted together repeat their header rows.
        if line.cells in headers:
            return line._replace(remark=_FURTHER_HEADER)
        return line._replace(remark=_MAYBE_HEADER) if line.number == doubted else line

    if count and rows:
        names = _grouped_names(names, rows[0], rows[count:])
    lines = chain(top, lines)
    return names, map(marked, lines) if count or doubted else lines


def _further_rows(names: list[str], rows: list[list[str]]) -> int:
    for count, row in enumerate(rows[:_MOST_FURTHER_ROWS], 1):
        # People add columns of their own.
        if 2 * sum(cell.replace(" ", "").startswith(_QUALTRICS_MARK) for cell in row) > sum(map(bool, row)):
            return count
    count = 0
    while count < min(_MOST_FURTHER_ROWS, len(rows)) and _is_header(names, rows[count], rows[count + 1 :]):
        count += 1
    return count


def _is_header(names: list[str], row: list[str], below: list[list[str]]) -> bool:
    """It takes evidence that no real row gives."""
    if names[1:] and list(map(_letters, row)) == list(map(_letters, names)) and any(map(_letters, row)):
        return True
    odd = _odd_columns(row, below)
    if _is_surveymonkeys(names, row, below, odd) or _is_rule(row, odd):
        return True
    words = {row[place] for place in odd if _WORD.search(row[place])}
    restates_name = any(row[place] in words and _letters(row[place]) == _letters(names[place]) for place in odd)
    return restates_name or (len(words) >= _WORDS_TO_BE_SURE and not _recurs(row, below))


def _is_surveymonkeys(names: list[str], row: list[str], below: list[list[str]], odd: list[int]) -> bool:
    """Its second row has no id or date. It has each question's kind, or the options of one that was named once."""
    kinds = set(row).intersection((_CHOICE, _OPEN_ANSWER)).difference(*below)
    if not odd or any(row[place] for place in odd):
        return _OPEN_ANSWER in kinds and "" in row
    names_options = any(_WORD.search(cell) and not name for name, cell in zip(names[1:], row[1:], strict=False))
    return _OPEN_ANSWER in kinds or ((bool(kinds) or names_options) and (not row[0] or len(odd) > 1))


def _is_rule(row: list[str], odd: list[int]) -> bool:
    """A line of dashes under the header. A lone "-" is also a common answer."""
    if any(cell.strip("-=:") for cell in row):
        return False
    # Markdown's bars leave an empty cell at each end.
    inner = row[1:-1] if row[2:] and not row[0] and not row[-1] else row
    return any(row[place] for place in odd) or all(len(cell) > 2 for cell in inner)


def _may_be_header(names: list[str], rows: list[list[str]]) -> bool:
    if not rows or len(names) < 2:
        return False
    row, *below = rows
    odd = _odd_columns(row, below)
    return bool(odd[1:] or any(_WORD.search(row[place]) for place in odd)) and not _recurs(row, below)


def _odd_columns(row: list[str], below: list[list[str]]) -> list[int]:
    """The columns that have a number or a date in every row below, if this row has one in none of them."""
    # A lone cell may be a footer.
    whole = [other for other in below if sum(map(bool, other)) > 1][:_ROWS_TO_COMPARE]
    columns = enumerate(zip(*whole, strict=False)) if whole[1:] else ()
    typed = [place for place, cells in columns if place < len(row) and all(map(_NUMBER_OR_DATE.fullmatch, cells))]
    return [] if any(_NUMBER_OR_DATE.fullmatch(row[place]) for place in typed) else typed


def _recurs(row: list[str], below: list[list[str]]) -> bool:
    return any(cell and cell == lower for other in below for cell, lower in zip(row, other, strict=False))


def _letters(cell: str) -> str:
    return re.sub(r"[\W_]", "", cell).casefold()


def _grouped_names(names: list[str], options: list[str], below: list[list[str]]) -> list[str]:
    """A question is named once, over all of its options.

    A checkbox's column holds its option or nothing. Those of one question share its name, and so are read as one.
    """
    full_names = []
    question = ""
    has_checkboxes = False
    for place, name in enumerate(names):
        option = options[place]
        is_checkbox = all(row[place] in ("", option) for row in below) and "specify" not in option
        if name:
            question = name
            has_checkboxes = is_checkbox
        elif option and question:
            name = question if has_checkboxes and is_checkbox else f"{question} - {option}"
        full_names.append(name)
    return full_names
