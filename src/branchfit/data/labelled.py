"""Labelled rows: a file's, with all of its label columns, and one head's."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from branchfit.data.readers.records import Source
from branchfit.data.readers.rows import Rows, find_cell
from branchfit.errors import BranchFitError
from branchfit.tasks.base import Task
from branchfit.tasks.cell import Cell
from branchfit.text.tokenizer import Document


@dataclass(frozen=True)
class Labelled:
    documents: list[Document]
    cells: list[Cell]

    def __len__(self) -> int:
        return len(self.documents)


@dataclass(frozen=True, slots=True)
class LabelledRow:
    document: Document
    cells: tuple[Cell | None, ...]
    """A label, or None, for each of `Task.head_columns`."""
    group: str | None
    place: str


Table = list[LabelledRow]


def read_table(
    source: Source, task: Task, text: Sequence[str], label: Sequence[str], group: str | None, group_needed: bool = True
) -> tuple[Table, list[str]]:
    """The rows that have a label, and a group if one is asked for. Also a warning about those that do not."""
    heads = task.head_columns(label).values()
    table, skipped = [], []
    for row in Rows(source, text, label, group if group_needed else None):
        written = dict(zip(label, row.values, strict=False))
        try:
            cells = tuple(task.cell({column: written[column] for column in columns}) for columns in heads)
        except BranchFitError as error:
            raise BranchFitError(f"{row.record.place}: {error}") from None
        name = find_cell(row.record, group) if group else None
        name = None if name is None and not (group and group_needed) else str(name or "")
        if all(cell is None for cell in cells) or (name is not None and not name.strip()):
            skipped.append(row.record.place)
        else:
            table.append(LabelledRow(row.document, cells, name, row.record.place))
    lacking = "label or no group" if group else "label"
    if not table:
        raise BranchFitError(f"every row of {source.name} has no {lacking}: fill in the column {label[0]!r}")
    return table, [
        f"rows with no {lacking} are skipped: {len(skipped):,}, the first at {skipped[0]}"
    ] if skipped else []


def labelled(rows: Iterable[LabelledRow], column: int = 0) -> Labelled:
    pairs = [(row.document, cell) for row in rows if (cell := row.cells[column]) is not None]
    return Labelled([document for document, _ in pairs], [cell for _, cell in pairs])


def check_spelling(task: Task, cells: Sequence[Cell]) -> None:
    """Refuse rows to score that share no label with the model."""
    found = {label for cell in cells for label in task.classes(cell)}
    if found and found.isdisjoint(task.labels):
        raise BranchFitError(
            f"no row to score has one of the model's labels ({', '.join(map(repr, task.labels[:20]))}), "
            f"and one has {min(found)!r}: spell the labels as in training"
        )
