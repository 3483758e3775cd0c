"""Excel and OpenDocument workbooks."""

import zipfile
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import chain, islice

from python_calamine import CalamineError, CalamineWorkbook

from branchfit.data.readers.delimited import LINES_ABOVE_HEADER, check_header, refuse_if_headless
from branchfit.data.readers.limits import AnyPath, check_zip_entries, open_binary
from branchfit.data.readers.records import ReadOptions, Record, column_key, distinct
from branchfit.errors import BranchFitError
from branchfit.tasks.cell import Literal, Value, as_value


def read_workbook(path: AnyPath, wanted: Sequence[str], options: ReadOptions) -> Iterator[Record]:
    try:
        with open_binary(path) as stream:
            # All but .xls are zips.
            with suppress(zipfile.BadZipFile):
                check_zip_entries(path, zipfile.ZipFile(stream).infolist())
            stream.seek(0)
            workbook = CalamineWorkbook.from_filelike(stream)
        sheet = _choose_sheet(workbook, path, wanted, options.sheet)
        rows = enumerate(_rows(workbook, sheet), 1)
        top = list(islice(rows, LINES_ABOVE_HEADER))
    except CalamineError as error:
        raise BranchFitError(
            f"{path} cannot be read as a workbook ({error}): save it again, with no password"
        ) from None
    filled = [(number, cells) for number, cells in top if any(map(str.strip, cells))]
    if not filled:
        return
    line, header = max(filled, key=lambda row: _named(row[1], wanted))
    if options.columns:
        if len(header) != len(options.columns):
            raise BranchFitError(
                f"{path} has {len(header)} columns, and data.columns {len(options.columns)}: name each"
            )
        line, header = 0, list(options.columns)
    else:
        refuse_if_headless(str(path), [cells for _, cells in top[line - 1 :]], wanted)
    names = [name.strip() for name in header]
    check_header(names, wanted, f"{path} sheet {sheet!r} row {line}")
    columns = distinct(names)
    for number, cells in chain(top[line:], rows):
        if cells != header or len(names) == 1:
            named: dict[str, Value] = dict(zip(columns, cells, strict=False)) if any(map(str.strip, cells)) else {}
            yield Record(f"{path} sheet {sheet!r} row {number}", named)


def _rows(workbook: CalamineWorkbook, sheet: str) -> Iterator[list[str]]:
    for row in workbook.get_sheet_by_name(sheet).to_python(skip_empty_area=False):
        yield [cell if isinstance(cell, Literal) else str(cell).replace("\r\n", "\n") for cell in map(as_value, row)]


def _named(cells: Sequence[str], wanted: Sequence[str]) -> int:
    return len(set(map(column_key, wanted)) & set(map(column_key, cells)))


def _choose_sheet(workbook: CalamineWorkbook, path: AnyPath, wanted: Sequence[str], asked: str | None) -> str:
    """The one that was asked for, or the only one with the most wanted columns."""
    sheets = workbook.sheet_names
    if asked is not None:
        if alike := [sheet for sheet in sheets if column_key(sheet) == column_key(asked)]:
            return alike[0]
        raise BranchFitError(f"{path} has no sheet {asked!r}: choose from {', '.join(map(repr, sheets))}")
    if len(sheets) == 1:
        return sheets[0]
    found = {
        sheet: max((_named(cells, wanted) for cells in islice(_rows(workbook, sheet), LINES_ABOVE_HEADER)), default=-1)
        for sheet in sheets
    }
    best = [sheet for sheet in sheets if found[sheet] == max(found.values())]
    if len(best) > 1:
        raise BranchFitError(
            f"the rows of {path} may be in any of the sheets {', '.join(map(repr, best))}: "
            "choose one with data.sheet (--sheet)"
        )
    return best[0]
