"""Labelled rows: a file's, with all of its label columns, and one head's."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

from branchfit.data.labels.blanks import fix_for_blanks, settle_blanks
from branchfit.data.labels.spellings import one_spelling, split_options
from branchfit.data.readers.annotators import DISAGREE, Accepted, Rejected
from branchfit.data.readers.cells import find_cell
from branchfit.data.readers.records import Record, Source
from branchfit.data.readers.rows import Row, Rows
from branchfit.errors import BranchFitError, listing
from branchfit.tasks.base import Task
from branchfit.tasks.cell import Cell, ClassNumber, Literal, Value, label_key, typed_form, whole_characters
from branchfit.tasks.multi_label import MultiLabel
from branchfit.text.tokenizer import Document

ORIGIN = "label_origin"
"""The column in which an export says how each labelled row was picked."""
MODEL_LABELLED = "model-labelled"
"""The origin of a label that no person gave."""
_BY_A_MODEL = f"marked as {MODEL_LABELLED}"


@dataclass(frozen=True)
class Labelled:
    documents: list[Document]
    cells: list[Cell]
    numbers: list[int] = field(default_factory=list)
    """Of the rows in their source."""

    def __len__(self) -> int:
        return len(self.documents)


@dataclass(frozen=True, slots=True)
class LabelledRow:
    document: Document
    cells: tuple[Cell | None, ...]
    """A label, or None, for each of `Task.head_columns`."""
    group: str | None
    place: str
    number: int = 0
    """From 0, among the source's rows."""


LabelledRows = list[LabelledRow]


def is_model_labelled(record: Record) -> bool:
    return record.cells.get(ORIGIN) == MODEL_LABELLED


def read_table(
    source: Source,
    task: Task,
    text: Sequence[str],
    label: Sequence[str],
    group: str | None,
    group_needed: bool = True,
    with_model_labels: bool = False,
) -> tuple[LabelledRows, list[str]]:
    """The rows that have a label, and a group if one is asked for. Also warnings about those that do not.

    Labels that are marked as a model's must be asked for, so that no score against them passes for an accuracy.
    """
    lacking = "label or no group" if group else "label"
    skipped: dict[str, list[str]] = defaultdict(list)
    rows = usable_rows(list(Rows(source, text, label, group if group_needed else None)), task, skipped)
    if not any(part.strip() for row in rows for part in row.document) and rows:
        raise BranchFitError(
            f"the column {listing(text)} is empty in every row of {source.name}: "
            "name the one that holds the texts with data.text=NAME (--text NAME)"
        )
    unlabelled = f"with no {lacking}"
    fixes = {}
    if not with_model_labels and any(is_model_labelled(row.record) for row in rows):
        skipped[_BY_A_MODEL] = [row.record.place for row in rows if is_model_labelled(row.record)]
        fixes[_BY_A_MODEL] = ". They measure no accuracy, and `fit` learns them only with data.labelled_by=MODEL_NAME"
        rows = [row for row in rows if not is_model_labelled(row.record)]
    if isinstance(task, MultiLabel):
        fixes[unlabelled] = f". {fix_for_blanks(len(label))}" if task.blank == "auto" else ""
    parsed = parse_labels([row.record for row in rows], [row.values[: len(label)] for row in rows], label, task)
    table = []
    for row, cells in zip(rows, parsed, strict=True):
        with _at(row.record):
            name = find_cell(row.record, group) if group else None
            name = None if name is None and not (group and group_needed) else whole_characters(str(name or ""))
        if all(cell is None for cell in cells) or (name is not None and not name.strip()):
            skipped[unlabelled].append(row.record.place)
        else:
            table.append(LabelledRow(row.document, cells, name, row.record.place, row.number))
    if not table:
        unusable = "".join(f", or is among the rows {why}" for why in skipped if why != unlabelled)
        fix = f"fill in the column {label[0]!r}{fixes.get(unlabelled, '')}{fixes.get(_BY_A_MODEL, '')}"
        raise BranchFitError(f"every row of {source.name} has no {lacking}{unusable}: {fix}")
    warnings = [
        f"rows {why} are skipped: {len(places):,}, the first at {places[0]}{fixes.get(why, '')}"
        for why, places in skipped.items()
    ]
    if isinstance(task, MultiLabel) and len(label) == 1:
        warnings += split_options((row.values[0] for row in rows), task)
    return table, warnings


def parse_labels(
    records: Sequence[Record], values: Sequence[Sequence[Value]], columns: Sequence[str], task: Task
) -> list[tuple[Cell | None, ...]]:
    """The one parser of labels: from each row's cells in the label columns, to a label or None for each head."""
    if isinstance(task, MultiLabel):
        values = settle_blanks(records, values, task)
    written = {}
    for place, column in enumerate(columns):
        named = _names_or_numbers([row[place] for row in values], task)
        written[column] = as_model_spells(named, task)
    heads = task.head_columns(columns).values()
    by_head = [_labels(records, {column: written[column] for column in head}, task) for head in heads]
    return list(zip(*by_head, strict=True))


def as_model_spells(values: list[Value], task: Task) -> list[Value]:
    """The number 1 means the class "1.0" of a model that learned from a CSV file, and True its "True".

    A label also means the class that it looks like.
    """
    known = set(task.labels)
    spellings = {typed_form(label): label for label in task.labels}
    looks = {label_key(label): label for label in task.labels}

    def spelled(value: Value) -> Value:
        if isinstance(value, list):
            return list(map(spelled, value))
        if isinstance(value, Literal) and value not in known:
            return spellings.get(typed_form(value), value)
        if isinstance(value, str) and value not in known:
            return looks.get(label_key(value), value)
        return value

    return list(map(spelled, values)) if known else values


def usable_rows(rows: list[Row], task: Task, skipped: dict[str, list[str]]) -> list[Row]:
    """Those whose annotators gave a label that this task can use."""
    usable = []
    for row in rows:
        why = row.record.unusable
        label = row.values[0]
        if isinstance(label, Accepted) and not isinstance(task, MultiLabel):
            why = why or DISAGREE
        # To a model that knows other classes, the lack of one names none of them.
        if isinstance(label, Rejected) and not set(task.labels) <= {label, label.label}:
            why = why or "with the answer 'reject'"
        if why:
            skipped[why].append(row.record.place)
        else:
            usable.append(row)
    return usable


def _names_or_numbers(values: list[Value], task: Task) -> list[Value]:
    """A file's own names for its class numbers, unless the task is about numbers or a model learned those."""
    items = (item for value in values for item in (value if isinstance(value, list) else [value]))
    names, known = {item: item.name for item in items if isinstance(item, ClassNumber)}, set(task.labels)
    by_number = not task.has_classes or len(known & names.keys()) > len(known & set(names.values()))

    def chosen(value: Value) -> Value:
        if isinstance(value, list):
            return list(map(chosen, value))
        return value.name if isinstance(value, ClassNumber) and not (by_number and value.name) else value

    return list(map(chosen, values)) if names else values


def _labels(records: Sequence[Record], written: dict[str, list[Value]], task: Task) -> list[Cell | None]:
    cells = []
    for place, record in enumerate(records):
        with _at(record):
            cells.append(task.cell({column: values[place] for column, values in written.items()}))
    cells = task.column(cells)
    return one_spelling(cells, task.labels) if task.has_classes else cells


@contextmanager
def _at(record: Record) -> Iterator[None]:
    try:
        yield
    except BranchFitError as error:
        raise BranchFitError(f"{record.place}: {error}") from None


def spelled_as(rows: LabelledRows, classes: Iterable[str]) -> LabelledRows:
    """With each label that looks like one of these classes, from another file, spelled as that one is."""
    known = list(classes)
    columns = [one_spelling(column, known) for column in zip(*(row.cells for row in rows), strict=True)]
    return [replace(row, cells=cells) for row, cells in zip(rows, zip(*columns, strict=True), strict=True)]


def labelled(rows: Iterable[LabelledRow], column: int = 0) -> Labelled:
    pairs = [(row, cell) for row in rows if (cell := row.cells[column]) is not None]
    return Labelled([row.document for row, _ in pairs], [cell for _, cell in pairs], [row.number for row, _ in pairs])


def check_spelling(task: Task, cells: Sequence[Cell]) -> None:
    """Refuse rows to score that share no label with the model."""
    found = {label for cell in cells for label in task.classes(cell)}
    if found and found.isdisjoint(task.labels):
        raise BranchFitError(
            f"no row to score has one of the model's labels ({', '.join(map(repr, task.labels[:20]))}), "
            f"and one has {min(found)!r}: spell the labels as in training"
        )
