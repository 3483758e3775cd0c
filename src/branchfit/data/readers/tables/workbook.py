"""Excel and OpenDocument workbooks."""

import zipfile
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import IO

from python_calamine import CalamineError, CalamineWorkbook

from branchfit.data.readers.limits import LINES_ABOVE_HEADER, AnyPath, check_zip_entries, open_binary
from branchfit.data.readers.records import ReadOptions, Record, Wanted, column_key, distinct, repeated
from branchfit.data.readers.tables import appearance
from branchfit.data.readers.tables.appearance import Grid, Merged
from branchfit.data.readers.tables.footers import above_footer
from branchfit.data.readers.tables.headers import Line, below_header, refuse_if_headless
from branchfit.errors import BranchFitError
from branchfit.tasks.cell import Literal, Value, as_value


def read_workbook(path: AnyPath, wanted: Wanted, options: ReadOptions) -> Iterator[Record]:
    with open_binary(path) as stream:
        sheet, grid, merges = _open_sheet(path, stream, wanted.columns, options.sheet)
        appearance.fill_down(grid, merges)
        header = _header(path, grid, wanted.columns, options.columns, bool(merges))
        if header is None:
            return
        names = [name.strip() for name in header.cells]
        labels = [place for place, name in enumerate(names) if column_key(name) in map(column_key, wanted.others)]
        appearance.show_codes(stream, sheet, grid, labels, f"{path} sheet {sheet!r}")
    lines: Iterator[Line] = (
        Line(number, cells)
        for number, cells in enumerate(grid[header.number :], header.number + 1)
        if cells != header.cells or len(names) == 1
    )
    in_header = [merged for merged in merges if merged.top == header.number - 1]
    if not options.columns:
        names, lines = below_header(names, lines, max((merged.bottom + 1 for merged in in_header), default=0))
    for merged in in_header:
        for place in range(merged.left, min(merged.right + 1, len(names))):
            names[place] = names[place] or names[merged.left]
    columns = distinct(names)
    repeats = repeated(names)
    for line in above_footer(names, lines, wanted.text):
        is_row = not (line.is_blank or (line.remark and line.remark.skips))
        cells: dict[str, Value] = dict(zip(columns, line.cells, strict=False)) if is_row else {}
        yield Record(f"{path} sheet {sheet!r} row {line.number}", cells, remark=line.remark, repeats=repeats)


def _open_sheet(
    path: AnyPath, stream: IO[bytes], wanted: Sequence[str], asked: str | None
) -> tuple[str, Grid, list[Merged]]:
    is_open_document = False
    # All but .xls are zips.
    with suppress(zipfile.BadZipFile):
        archive = zipfile.ZipFile(stream)
        check_zip_entries(path, archive.infolist())
        is_open_document = "content.xml" in archive.namelist()
    stream.seek(0)
    try:
        workbook = CalamineWorkbook.from_filelike(stream)
        name = _choose_sheet(workbook, path, wanted, asked)
        sheet = workbook.get_sheet_by_name(name, load_merged_cells=not is_open_document)
    except CalamineError as error:
        raise BranchFitError(
            f"{path} cannot be read as a workbook ({error}): save it again, with no password"
        ) from None
    if is_open_document:
        merges = appearance.open_document_merges(archive, name)
    else:
        merges = [Merged(*start, *end) for start, end in sheet.merged_cell_ranges]
    return name, _written(sheet.to_python(skip_empty_area=False)), merges


def _written(rows: Sequence[Sequence[object]]) -> Grid:
    return [
        [cell if isinstance(cell, Literal) else str(cell).replace("\r\n", "\n") for cell in map(as_value, row)]
        for row in rows
    ]


def _header(
    path: AnyPath, grid: Grid, wanted: Sequence[str], given: Sequence[str] | None, has_merges: bool
) -> Line | None:
    """The first row that names the most wanted columns. Names that were given are row 0."""
    top = [Line(number, cells) for number, cells in enumerate(grid[:LINES_ABOVE_HEADER], 1)]
    filled = [line for line in top if not line.is_blank]
    if not filled:
        return None
    header = max(filled, key=lambda line: _named(line.cells, wanted))
    if not given:
        # A merged name comes again below itself.
        if not has_merges:
            refuse_if_headless(str(path), grid[header.number - 1 : LINES_ABOVE_HEADER], wanted)
        return header
    if len(header.cells) != len(given):
        raise BranchFitError(f"{path} has {len(header.cells)} columns, and data.columns {len(given)}: name each")
    return Line(0, list(given))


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

    def most_named(name: str) -> int:
        sheet = workbook.get_sheet_by_name(name, load_merged_cells=False)
        top = _written(sheet.to_python(skip_empty_area=False, nrows=LINES_ABOVE_HEADER))
        return max((_named(cells, wanted) for cells in top), default=-1)

    counts = {sheet: most_named(sheet) for sheet in sheets}
    best = [sheet for sheet in sheets if counts[sheet] == max(counts.values())]
    if len(best) > 1:
        raise BranchFitError(
            f"the rows of {path} may be in any of the sheets {', '.join(map(repr, best))}: "
            "choose one with data.sheet (--sheet)"
        )
    return best[0]
