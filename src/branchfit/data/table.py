"""Texts and their labels in memory. The labels go through the parser that a file's do."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

from pydantic import ValidationError

from branchfit.data.labelled import LabelledRow, parse_labels
from branchfit.data.readers.records import Record
from branchfit.data.texts import as_documents, as_list, frame_columns, text_list
from branchfit.errors import BranchFitError
from branchfit.spec import first_problem
from branchfit.tasks import TASKS
from branchfit.tasks.base import Task
from branchfit.tasks.cell import FLAGS, Literal, Value, as_value
from branchfit.tasks.multi_label import MultiLabel, check_positions_name_classes
from branchfit.tasks.single_label import SingleLabel
from branchfit.text.tokenizer import Document

TEXT = "text"
LABEL = "label"


@dataclass(frozen=True)
class Table:
    fields: tuple[str, ...]
    task: Task
    """The one that read the labels."""
    documents: list[Document]
    """Every text, with a label or not."""
    rows: list[LabelledRow]
    """Those that have a label. Each one's number is its place among the documents."""

    @property
    def kind(self) -> str:
        """The task's name."""
        return str(self.task.model_dump()["kind"])

    @classmethod
    def of(
        cls, texts: Any, labels: Any = None, task: Task | str | None = None, fields: tuple[str, ...] | None = None
    ) -> Self:
        """From lists, arrays, series or data frames. The labels imply the task, and the first text the fields."""
        texts = text_list(texts)
        fields = fields or _fields(texts)
        documents = as_documents(texts, fields)
        given = GivenLabels.of([None] * len(documents) if labels is None else labels)
        if len(given.rows) != len(documents) or not documents:
            raise BranchFitError(
                f"there are {len(documents):,} texts and {len(given.rows):,} labels: give one for each"
            )
        if not isinstance(task, Task):
            task = _task_named(task or given.implied_task)
        columns, values = given.as_cells(task)
        records = [Record(f"text {number}", {}) for number in range(len(documents))]
        parsed = parse_labels(records, values, columns, task)
        rows = [
            LabelledRow(documents[number], cells, None, records[number].place, number)
            for number, cells in enumerate(parsed)
            if cells[0] is not None
        ]
        if rows and not task.labels and not any(part.strip() for document in documents for part in document):
            raise BranchFitError("every text is empty: check which column you passed")
        return cls(fields, task, documents, rows)


@dataclass(frozen=True)
class GivenLabels:
    """A caller's labels, laid out as the label columns of a file."""

    rows: list[list[Any]]
    names: tuple[str | int, ...] = ()
    """A data frame's columns, or a matrix's positions. Empty for one item a text."""

    @classmethod
    def of(cls, labels: Any) -> Self:
        if isinstance(labels, cls):
            return labels
        if isinstance(labels, str | bytes | Mapping | set) or getattr(labels, "ndim", 1) not in (1, 2):
            raise BranchFitError("labels must hold one item for each text: a label, a list of labels, or None")
        columns = frame_columns(labels)
        if columns is not None:
            return cls([list(row) for row in zip(*columns.values(), strict=True)], tuple(columns))
        if getattr(labels, "ndim", 1) == 2:
            return cls(as_list(labels), tuple(range(labels.shape[1])))
        return cls([[label] for label in as_list(labels)])

    def has_flag_columns(self, task: Task) -> bool:
        """Whether each column is a class."""
        if len(self.names) == 1 and isinstance(task, MultiLabel):
            values = (as_value(row[0]) for row in self.rows)
            return all(isinstance(value, Literal) and value in FLAGS for value in values)
        return len(self.names) > 1

    @property
    def implied_task(self) -> str:
        has_several = any(len(row) != 1 or isinstance(as_value(row[0]), list | dict) for row in self.rows)
        return "multi_label" if has_several else "single_label"

    def as_cells(self, task: Task) -> tuple[tuple[str, ...], list[list[Value]]]:
        """The columns' names, and each text's cells as a file would spell them."""
        values = [[as_value(label) for label in row] for row in self.rows]
        if not self.has_flag_columns(task):
            if isinstance(task, SingleLabel) and not task.labels:
                _refuse_continuous([row[0] for row in values])
            return (LABEL,), values
        if not isinstance(task, MultiLabel):
            raise BranchFitError("the labels have several columns: give one label a text, or use task='multi_label'")
        if all(isinstance(name, int) for name in self.names):
            check_positions_name_classes(task)
        columns = tuple(map(str, self.names))
        if len(columns) == 1:
            # A file's lone column lists its classes.
            return columns, [[flag and ([*columns] if FLAGS[str(flag)] else [])] for [flag] in values]
        return columns, values


def reading_task(kind: str | None, settings: Mapping[str, Any]) -> Task | str | None:
    """The task for `Table.of`, with any dotted settings that say how its labels are written."""
    kind = str(settings["task"]) if "task" in settings else kind
    reading = {key: settings[f"task.{key}"] for key in ("separators", "blank") if f"task.{key}" in settings}
    if not reading or kind not in (None, "multi_label"):
        return kind
    try:
        return MultiLabel(**reading)
    except ValidationError as error:
        raise BranchFitError(f"task.{first_problem(error)}") from None


def _fields(texts: Sequence[Any]) -> tuple[str, ...]:
    fields = tuple(texts[0]) if texts and isinstance(texts[0], Mapping) else (TEXT,)
    if LABEL in fields:
        raise BranchFitError("the texts have a column 'label': pass it as the labels, and drop it from the texts")
    return fields


def _task_named(kind: str) -> Task:
    if kind not in TASKS:
        raise BranchFitError(f"the task {kind!r} is unknown: use {', '.join(TASKS)}")
    return TASKS[kind]()


def _refuse_continuous(values: Sequence[Value]) -> None:
    """Half stars repeat, and can be classes. Measurements do not."""
    given = [value for value in values if isinstance(value, str) and value]
    if any(isinstance(value, Literal) and "." in value for value in given) and 2 * len(set(given)) > len(given):
        raise BranchFitError(
            f"the labels are continuous, with {len(set(given)):,} values in {len(given):,} rows: "
            "use task='regression', or give the classes as strings"
        )
