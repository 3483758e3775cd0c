"""The rows to count: a file's, or a caller's in memory."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from typing import Any, get_args

import numpy as np

from branchfit.console import log
from branchfit.data.labelled import ORIGIN, parse_labels, usable_rows
from branchfit.data.readers.cells import column_names, find_cell
from branchfit.data.readers.records import Record, Source
from branchfit.data.readers.rows import Row, Rows, chunks
from branchfit.data.table import Table
from branchfit.data.texts import as_list, frame_columns, text_list
from branchfit.errors import BranchFitError
from branchfit.inference.counting.counter import CountedRow, Counter
from branchfit.inference.counting.counts import Counts
from branchfit.inference.counting.dates import Order
from branchfit.inference.counting.groups import Column
from branchfit.inference.model import Model
from branchfit.store.head import SavedHead
from branchfit.tasks.base import Task
from branchfit.tasks.cell import Cell, Value, as_value, is_blank
from branchfit.tasks.multi_label import Blank, MultiLabel


def file_rows(
    head: SavedHead,
    source: Source,
    text: Sequence[str],
    label: Sequence[str] | None,
    by: Sequence[str],
    blank: Blank | None,
) -> Iterator[list[CountedRow]]:
    """The training's label column may be missing, but one that the user names may not."""
    description = head.description
    task = _reading_task(description.task, blank)
    columns = tuple(label or description.label)
    if len(task.head_columns(columns)) > 1:
        raise BranchFitError("this head has one label column: give --label once")
    asks_of_blanks = isinstance(description.task, MultiLabel) and description.task.blank == "no_label" and not blank
    done = 0
    for chunk in chunks(
        Rows(source, text, columns, label_needed=bool(label) or blank == "no_label"), lambda row: row.document
    ):
        if done:
            log.info(f"Counted {done:,} rows")
        else:
            _refuse_missing(chunk, by)
        done += len(chunk)
        rows = [row for row in chunk if _is_in_group(row.record, description.group)]
        cells = _labels(rows, columns, task)
        if asks_of_blanks and cells and len(cells) < len(rows):
            raise BranchFitError(
                "in this model's training a blank label meant that no class applies: give --blank no_label if it "
                "means that here too, or --blank unlabelled if such rows are not checked"
            )
        yield [
            CountedRow(
                row.document,
                cells.get(row.number),
                [_cell(row.record, column) for column in by],
                _origin(row.record) if row.number in cells else "",
            )
            for row in rows
        ]


def _reading_task(task: Task, blank: Blank | None = None) -> Task:
    return task.model_copy(update={"blank": blank or "auto"}) if isinstance(task, MultiLabel) else task


def _cell(record: Record, column: str) -> Value:
    cell = find_cell(record, column)
    return "" if cell is None else cell


def _refuse_missing(rows: Sequence[Row], by: Sequence[str]) -> None:
    for column in by:
        if all(find_cell(row.record, column) is None for row in rows):
            present = ", ".join(repr(name[:40]) for name in islice(column_names(rows[0].record.cells), 12))
            raise BranchFitError(
                f"{rows[0].record.place} has no column {column!r}, only {present}: give --by one of those"
            )


def _is_in_group(record: Record, group: tuple[str, str] | None) -> bool:
    """A group's head counts that group's rows, or all if the file lacks the group's column."""
    return group is None or find_cell(record, group[0]) in (None, group[1])


def _labels(rows: list[Row], columns: Sequence[str], task: Task) -> dict[int, Cell]:
    """By the row's number."""
    rows = usable_rows(rows, task, defaultdict(list))
    # The labelling page's export keeps a spreadsheet from running a name such as "@home".
    unescaped = {f"'{label}": label for label in task.labels if f"'{label}" not in task.labels}
    values = [
        [unescaped.get(value, value) if isinstance(value, str) else value for value in row.values] for row in rows
    ]
    parsed = parse_labels([row.record for row in rows], values, columns, task)
    return {row.number: cell for row, (cell,) in zip(rows, parsed, strict=True) if cell is not None}


def _origin(record: Record) -> str:
    origin = find_cell(record, ORIGIN)
    if origin is None:
        # Before release 0.3 the export did not say, and four of five of its labels are of chosen rows.
        return "chosen" if {"guess", "guess_probability"} <= record.cells.keys() else ""
    return "" if is_blank(origin) else str(origin).strip().casefold()[:20]


def count_in_memory(
    model: Model, head: SavedHead, texts: Any, labels: Any, by: Any, dates: Order | None, unseen: bool
) -> Counts:
    if dates not in (None, *get_args(Order)):
        raise BranchFitError(f"dates={dates!r} is unknown: use 'day-first' or 'month-first'")
    frame = frame_columns(texts)
    texts = text_list(texts)
    table = Table.of(texts, labels, _reading_task(head.description.task), head.description.text)
    cells = {row.number: row.cells[0] for row in table.rows}
    columns = _columns_to_count_by(by, frame, len(texts))
    origins = [
        _origin(Record("", {str(name): as_value(cell) for name, cell in text.items()}))
        if number in cells and isinstance(text, Mapping)
        else ""
        for number, text in enumerate(texts)
    ]
    rows = (
        CountedRow(document, cells.get(number), [values[number] for values in columns.values()], origins[number])
        for number, document in enumerate(table.documents)
    )
    return Counter(model, head, list(columns), unseen).count(chunks(rows, lambda row: row.document), dates, "the texts")


def _columns_to_count_by(by: Any, frame: dict[Any, list[Any]] | None, rows: int) -> dict[str, list[Value]]:
    if by is None or (isinstance(by, list | tuple) and not by):
        return {}
    names = [by] if isinstance(by, str) else by
    is_names = isinstance(names, list | tuple) and all(isinstance(name, str) for name in names)
    if isinstance(by, str) or (is_names and frame and (len(names) != rows or all(name in frame for name in names))):
        missing = [name for name in names if Column(name).name not in (frame or ())]
        if missing or not frame:
            raise BranchFitError(
                f"the texts have no column {missing[0]!r}: give a data frame that has it, or by={{name: values}}"
            )
        by = {name: frame[Column(name).name] for name in names}
    columns = by if isinstance(by, Mapping) else frame_columns(by) or {getattr(by, "name", None) or "group": by}
    values = {}
    for name, column in columns.items():
        if isinstance(column, np.ndarray) and column.dtype.kind == "M":
            # As a list, the finest would become plain numbers.
            column = column.astype("datetime64[s]")
        is_sequence = hasattr(column, "__iter__") and not isinstance(column, str)
        values[str(name)] = list(map(as_value, as_list(column))) if is_sequence else []
        if len(values[str(name)]) != rows:
            raise BranchFitError(
                f"there are {rows:,} texts and {len(values[str(name)]):,} values of {str(name)!r} to count by: "
                "give one for each"
            )
    return values
