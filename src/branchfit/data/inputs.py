"""The data of one run: its settings, and the sources that they name."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cache, cached_property, partial
from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field, PositiveInt, model_validator

from branchfit.data.class_names import described_classes
from branchfit.data.labelled import LabelledRows, read_table, spelled_as
from branchfit.data.readers.named import NamedSet, Split
from branchfit.data.readers.records import ReadOptions, Source, column_key
from branchfit.data.readers.rows import Rows, repeat_key
from branchfit.data.readers.sources import Files
from branchfit.data.table import Table
from branchfit.files import digest, shipped
from branchfit.runtime.excerpts import FEWEST_TOKENS
from branchfit.spec import Spec, listed
from branchfit.tasks.base import Task
from branchfit.tasks.multi_label import MultiLabel
from branchfit.text.tokenizer import Document

Columns = Annotated[tuple[str, ...], BeforeValidator(listed), Field(min_length=1)]
LOCATIONS = ("train", "validation", "test", "unlabelled", "exclude")


class DataSettings(Spec):
    source: NamedSet | Literal["sample"] | None = None
    language: str | None = None
    train: str | None = None
    validation: str | None = None
    test: str | None = None
    unlabelled: str | None = None
    exclude: str | None = None
    text: Columns = ("text",)
    label: Columns = ("label",)
    classes: Annotated[dict[str, str] | None, BeforeValidator(described_classes)] = None
    """Each class's description, which may be empty."""
    labelled_by: str | None = None
    """The language model that gave some of `train`'s labels. Scores against those are no accuracy, and are left out."""
    group: str | None = None
    sample: PositiveInt | None = None
    test_sample: PositiveInt | None = None
    tokens: Literal["auto", "all"] | Annotated[int, Field(ge=FEWEST_TOKENS)] = "auto"
    """The most that a classifier reads of a text. `auto` sets a bound only for a hybrid head on long texts."""
    holdout: float = Field(0.1, ge=0, lt=1)
    folds: Literal["auto", "always"] | Annotated[int, Field(ge=2)] | None = "auto"
    encoding: str = "utf-8"
    sheet: str | None = None
    format: str | None = None
    columns: Columns | None = None
    """The columns' names, for a table with no header."""

    @property
    def read_options(self) -> ReadOptions:
        return ReadOptions(self.encoding, self.sheet, self.format, self.columns)

    @property
    def validates_on_model_labels(self) -> bool:
        return bool(self.labelled_by) and not self.validation

    @property
    def uses_sample(self) -> bool:
        return self.source == "sample" and self.train is None and not self.classes

    @model_validator(mode="after")
    def _check_sample(self) -> Self:
        for key in ("test", "validation"):
            if self.uses_sample and getattr(self, key):
                raise ValueError(f"data.{key} would score a model of the bundled sample: give data.train too")
        if self.validation and isinstance(self.folds, int):
            raise ValueError("data.folds makes its own validation rows: give it or data.validation")
        if "-" in (getattr(self, key) for key in LOCATIONS):
            raise ValueError("training reads its data more than once, so it needs a file, not standard input")
        return self


class Inputs:
    """The sources in the given roles. A source in any other role is never opened."""

    def __init__(self, settings: DataSettings, roles: Iterable[str], table: Table | None = None) -> None:
        """A `table` in memory takes the place of `train`."""
        self.settings = settings
        if table and settings.classes:
            table = replace(table, rows=spelled_as(table.rows, settings.classes))
        self._given = table
        if table:
            settings = settings.model_copy(update={"train": None, "source": None})
        files = cache(partial(Files, options=settings.read_options, steady=True))
        self.sources = {role: source for role in roles if (source := _open(settings, role, files))}
        self._tables: dict[str, tuple[LabelledRows, list[str]]] = {}

    def has(self, role: str) -> bool:
        return role in self.sources or (role == "train" and self._given is not None)

    def table(self, role: str, task: Task) -> tuple[LabelledRows, list[str]]:
        """As `read_table` gives it. It is read once."""
        if role == "train" and self._given:
            unlabelled = len(self._given.documents) - len(self._given.rows)
            return self._given.rows, [f"texts with no label are skipped: {unlabelled:,}"] if unlabelled else []
        if role not in self._tables:
            data = self.settings
            is_taught = role == "train" and bool(data.labelled_by)
            source = self.sources[role]
            if isinstance(task, MultiLabel):
                # A listed class is read whole, though its name may hold a separator.
                with_separators = [name for name in data.classes or () if set(name) & set(task.separators)]
                task = task.model_copy(update={"labels": (*task.labels, *with_separators)})
            rows, warnings = read_table(source, task, data.text, data.label, data.group, with_model_labels=is_taught)
            classes = self._classes_before(role, task)
            self._tables[role] = spelled_as(rows, classes) if classes else rows, warnings
        return self._tables[role]

    def _classes_before(self, role: str, task: Task) -> list[str]:
        """Those that were named or, for rows to score, trained on."""
        trained = self._given.rows if self._given else self._tables.get("train", ([], []))[0]
        cells = (cell for row in trained for cell in row.cells if cell and role != "train")
        return sorted({label for cell in cells for label in task.classes(cell)}.union(self.settings.classes or ()))

    def other_fields(self) -> dict[str, dict[str, str]]:
        """By a training row's place, its cells of words that are neither text nor label. The file is read again."""
        data = self.settings
        used = {column_key(column) for column in (*data.text, *data.label)}
        records = self.sources["train"].records(data.text, data.label) if "train" in self.sources else ()
        return {
            record.place: {
                column: cell
                for column, cell in record.cells.items()
                if column_key(column) not in used and isinstance(cell, str) and any(map(str.isalpha, cell))
            }
            for record in records
        }

    @cached_property
    def fingerprints(self) -> dict[str, str]:
        return {role: source.fingerprint for role, source in self.sources.items()}

    @cached_property
    def excluded(self) -> frozenset[int]:
        if "exclude" not in self.sources:
            return frozenset()
        return frozenset(repeat_key(row.document) for row in Rows(self.sources["exclude"], self.settings.text))

    def text_fingerprint(self, *roles: str) -> str:
        return digest([self.fingerprints.get(role) for role in (*roles, "exclude")], self.settings.text)

    def documents(self, *roles: str) -> Iterator[Document]:
        """The texts of these roles that are neither blank nor excluded."""
        for role in roles:
            yield from (document for _, document in self._numbered_documents(role) if self._is_readable(document))

    def unlabelled_documents(self, task: Task) -> Iterator[Document]:
        """As `documents`, of the training rows that have no label and then of `unlabelled`."""
        labelled = {row.number for row in self.table("train", task)[0]}
        # With the label columns, which can decide where a table starts and which rows are one text.
        for number, document in self._numbered_documents("train", self.settings.label):
            if number not in labelled and self._is_readable(document):
                yield document
        if self.fingerprints.get("unlabelled") != self.fingerprints.get("train"):
            yield from self.documents("unlabelled")

    def _is_readable(self, document: Document) -> bool:
        return any(map(str.strip, document)) and not self.excludes(document)

    def _numbered_documents(self, role: str, label: Sequence[str] = ()) -> Iterable[tuple[int, Document]]:
        if role in self.sources:
            return ((row.number, row.document) for row in Rows(self.sources[role], self.settings.text, label))
        return enumerate(self._given.documents) if role == "train" and self._given else ()

    def excludes(self, document: Document) -> bool:
        return bool(self.excluded) and repeat_key(document) in self.excluded


def _open(settings: DataSettings, role: str, files: Callable[[str], Files]) -> Source | None:
    if (location := getattr(settings, role)) is not None:
        # A folder of splits gives each role its own, so that test rows are never trained on.
        splits = ["test"] if role == "exclude" else [role, "train"] if role == "unlabelled" else [role]
        return files(location).narrowed(*splits)
    if settings.train is not None:
        wanted = role == "test" or (role == "validation" and not isinstance(settings.folds, int))
        return files(settings.train).split(role) if wanted else None
    if settings.source is None:
        return None
    if settings.source == "sample":
        wanted = settings.uses_sample and role in ("train", "test")
        return Files(str(shipped("data") / "sample" / f"{role}.csv")) if wanted else None
    split = getattr(settings.source, role, None)
    return Split(settings.source, split) if split else None
