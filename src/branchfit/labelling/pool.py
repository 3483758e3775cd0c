"""The distinct texts of a file, and the labels that it already has."""

import heapq
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import islice
from typing import Self

from branchfit.console import log
from branchfit.data.labelled import LabelledRows, is_model_labelled, read_table
from branchfit.data.labels.spellings import one_spelling
from branchfit.data.odd_classes import odd_classes
from branchfit.data.readers.cells import find_cell
from branchfit.data.readers.records import ReadOptions, Record
from branchfit.data.readers.rows import Rows, repeat_key
from branchfit.data.readers.sources import Files
from branchfit.errors import BranchFitError, listing
from branchfit.tasks.base import Classes
from branchfit.tasks.cell import Cell, is_blank
from branchfit.tasks.multi_label import MultiLabel
from branchfit.tasks.single_label import SingleLabel
from branchfit.text.tokenizer import Document

MOST_TEXTS = 100_000
_MOST_ODD_CLASSES = 5
_NO_LABEL_YET = "with no label yet"
_TASKS: dict[str, type[Classes]] = {"single_label": SingleLabel, "multi_label": MultiLabel}


def text_key(document: Document) -> str:
    """A label belongs to a text, not to a row, so it survives any change to the file around it."""
    return f"{repeat_key(document):016x}"


def new_task(kind: str, classes: Iterable[str] = ()) -> Classes:
    if kind not in _TASKS:
        raise BranchFitError(f"the task {kind!r} has no classes to label: use {' or '.join(_TASKS)}")
    return _TASKS[kind](labels=tuple(sorted(classes)))


@dataclass(frozen=True)
class TextFile:
    """A user's file, and how to read it."""

    location: str
    options: ReadOptions = field(default_factory=ReadOptions)
    text: tuple[str, ...] = ("text",)
    label: tuple[str, ...] = ("label",)
    task: str = "single_label"

    def __post_init__(self) -> None:
        if self.task == "single_label" and self.label[1:]:
            raise BranchFitError(
                "one column is labelled at a time: give --label once, or --task multi_label if each holds 0 or 1"
            )

    @property
    def reading_options(self) -> list[str]:
        """What another command needs to read it alike."""
        own = self.options
        given = {"encoding": own.encoding != "utf-8" and own.encoding, "sheet": own.sheet, "format": own.format}
        return [
            f"--{name}={value}" for name, value in (given | {"columns": ",".join(own.columns or ())}).items() if value
        ]

    def source(self) -> Files:
        if self.location == "-":
            raise BranchFitError("the texts are read more than once, so they need a file, not standard input")
        return Files(self.location, self.options, steady=True).narrowed("train", "unlabelled")

    def is_labelled(self, record: Record) -> bool:
        """An empty cell is a row still to label. An empty list says, under `multi_label`, that no class applies."""
        cells = [find_cell(record, column) for column in self.label]
        return any(
            self.task == "multi_label" if cell == [] else cell is not None and not is_blank(cell) for cell in cells
        )

    def labelled_rows(self, with_model_labels: bool = False) -> LabelledRows:
        task = MultiLabel(blank="unlabelled") if self.task == "multi_label" else new_task(self.task)
        source = _PartlyLabelled(self)
        table, warnings = read_table(source, task, self.text, self.label, None, with_model_labels=with_model_labels)
        for warning in (*warnings, *islice(odd_classes(table, task), _MOST_ODD_CLASSES)):
            if _NO_LABEL_YET not in warning:
                log.warning(warning)
        return table


class _PartlyLabelled:
    """The file as a source whose unlabelled rows are marked, so that they keep their numbers."""

    def __init__(self, file: TextFile) -> None:
        self._file, self._source = file, file.source()
        self.name = self._source.name

    @property
    def fingerprint(self) -> str:
        return self._source.fingerprint

    def records(self, text: Sequence[str], others: Sequence[str] = ()) -> Iterator[Record]:
        for record in self._source.records(text, others):
            yield (
                record if self._file.is_labelled(record) else record._replace(unusable=record.unusable or _NO_LABEL_YET)
            )


@dataclass
class Pool:
    """In the order of their keys, which is a random one."""

    keys: list[str]
    documents: list[Document]
    numbers: list[int]
    """The first row that has each text."""
    given: dict[str, Cell]
    """The labels that came with the texts, by key."""
    total: int
    """Distinct texts, before any sampling."""

    @cached_property
    def places(self) -> dict[str, int]:
        return {key: place for place, key in enumerate(self.keys)}

    def given_as(self, classes: Iterable[str]) -> dict[str, Cell]:
        """`given`, with each label that looks like one of these classes spelled as that one is."""
        return dict(zip(self.given, one_spelling(list(self.given.values()), classes), strict=True))

    @classmethod
    def of(cls, rows: Iterable[tuple[int, Document]], given: dict[str, Cell], kept: Collection[str] = ()) -> Self:
        """Of numbered documents. A sample always has the labelled ones, and those whose keys are in `kept`."""
        found: dict[str, tuple[int, Document]] = {}
        seen: set[int] = set()

        def sampled() -> dict[str, tuple[int, Document]]:
            drawn = set(heapq.nsmallest(MOST_TEXTS, found))
            return {key: own for key, own in found.items() if key in drawn or key in given or key in kept}

        for number, document in rows:
            if any(map(str.strip, document)) and (code := int(key := text_key(document), 16)) not in seen:
                seen.add(code)
                found[key] = (number, document)
                found = found if len(seen) % MOST_TEXTS else sampled()
        keys = sorted(found := sampled())
        labels = {key: cell for key, cell in given.items() if key in found}
        return cls(keys, [found[key][1] for key in keys], [found[key][0] for key in keys], labels, len(seen))

    @classmethod
    def read(cls, file: TextFile, kept: Collection[str] = ()) -> Self:
        source = file.source()
        labelled = any(
            file.is_labelled(record) and not is_model_labelled(record) for record in source.records(file.text)
        )
        given = _first_labels(file.labelled_rows()) if labelled else {}
        pool = cls.of(((row.number, row.document) for row in Rows(source, file.text)), given, kept)
        if not pool.keys:
            raise BranchFitError(
                f"the column {listing(file.text)} is empty in every row of {source.name}: "
                "name the one that holds the texts with --text NAME"
            )
        if pool.total > len(pool.keys):
            log.info(f"The file has {pool.total:,} distinct texts, so rows come from a sample of {len(pool.keys):,}")
        return pool


def _first_labels(table: LabelledRows) -> dict[str, Cell]:
    given: dict[str, Cell] = {}
    conflicts = [
        row.place
        for row in table
        if (cell := row.cells[0]) is not None and given.setdefault(text_key(row.document), cell) != cell
    ]
    if conflicts:
        log.warning(
            f"{len(conflicts):,} rows repeat a text with another label, such as {conflicts[0]}: its first label counts"
        )
    return given
