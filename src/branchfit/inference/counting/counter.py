"""Run a head over rows, a chunk at a time. What it makes of them goes to disk, so memory holds a few numbers a row."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import chain
from tempfile import TemporaryFile
from typing import IO, Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from branchfit.data.labelled import MODEL_LABELLED, check_spelling
from branchfit.data.prompts import Unanswered
from branchfit.errors import BranchFitError
from branchfit.inference.counting.counts import Counts
from branchfit.inference.counting.dates import Order
from branchfit.inference.counting.groups import columns_named, grouping_of
from branchfit.inference.counting.tally import ErrorRate, Floats, HeldOut, Tally
from branchfit.inference.model import Model
from branchfit.runtime.legibility import are_unread, unread_warning
from branchfit.store.head import SavedHead
from branchfit.store.learned_rows import LearnedRows, text_keys
from branchfit.tasks.base import Task
from branchfit.tasks.cell import Cell, Value
from branchfit.tasks.regression import Regression
from branchfit.text.tokenizer import Document

_CHARACTERS_SHOWN = 300
# So many rows show which of several text columns is a question.
_OPENING_ROWS = 1000
# A probability of 0 could never be reweighted.
_LEAST_PROBABILITY = 1e-12


class CountedRow(NamedTuple):
    document: Document
    cell: Cell | None
    by: Sequence[Value]
    origin: str = ""
    """How the labelling page picked it."""


class Counter:
    def __init__(self, model: Model, head: SavedHead, by: Sequence[str], unseen: bool = False) -> None:
        """`unseen` is the user's word that a head with no record of its rows learned none of these."""
        self._model = model
        if head.learned and any(level.description.corrected for level in head.relatives.values()):
            # The levels of a taxonomy answer together, so one's corrections move the others' answers.
            head = replace(head, learned=head.learned.with_corrections([]))
        self._head = head
        self._task = head.description.task
        self.columns = columns_named(by)
        self._learned = head.learned or (LearnedRows.of([]) if unseen else None)
        self._rows = 0
        self._empty = 0
        self._model_labelled = 0
        self._unanswered = Unanswered([])
        self._keys: list[NDArray[np.int64]] = []
        self._labelled: list[int] = []
        self._cells: list[Cell] = []
        self._origins: list[str] = []
        self._unread: list[int] = []
        self._out_of_fold: list[int] = []
        self._memorised: list[int] = []
        self._held_out_places: dict[int, int] = {}
        self._learned_keys: set[int] = set()
        if self._learned:
            self._held_out_places = {key: place for place, key in enumerate(self._learned.held_out_keys.tolist())}
            self._learned_keys = set(self._learned.keys.tolist())

    def count(self, chunks: Iterator[Sequence[CountedRow]], order: Order | None, name: str) -> Counts:
        with _scratch_files() as (predicted, decided, excerpts):
            opening = _opening(chunks)
            self._unanswered = Unanswered([row.document for row in chain(*opening)][:_OPENING_ROWS])
            for chunk in chain(opening, chunks):
                self._add(chunk, predicted, decided, excerpts)
            if not self._rows:
                raise BranchFitError(f"no row of {name} has a text: check which column is read (--text)")
            grouping = grouping_of(self.columns, order)
            shape = self._rows, len(self._task.labels)
            predicted.flush()
            decided.flush()
            tally = self._tally(
                np.memmap(predicted, float, "r", shape=shape), np.memmap(decided, bool, "r", shape=shape)
            )
            warnings = [unread_warning(len(self._unread), self._rows)] if self._unread else []
            if self._empty:
                warnings.append(f"rows with no text are left out of every share: {self._empty:,}")
            warnings += self._unanswered.warnings
            if self._model_labelled:
                warnings.append(
                    f"model-labelled rows are no person's check, so they count as unlabelled: {self._model_labelled:,}"
                )
            if self._head.description.labelled_by:
                warnings.append(
                    f"this model learned from the language model {self._head.description.labelled_by!r}. Where no row "
                    "is checked, the intervals leave out that teacher's own errors: check a random sample"
                )
            excerpts.seek(0)
            return Counts._of(tally, grouping, map(json.loads, excerpts), name, warnings)

    def _add(self, chunk: Sequence[CountedRow], predicted: IO[bytes], decided: IO[bytes], excerpts: IO[bytes]) -> None:
        rows = [row for row in chunk if any(map(str.strip, row.document))]
        self._empty += len(chunk) - len(rows)
        rows = [row for row in rows if not self._unanswered.leaves_out(row.document)]
        if not rows:
            return
        # First, so that a column with too many values is refused before the wait.
        for number, row in enumerate(rows, self._rows):
            for column, cell in zip(self.columns, row.by, strict=True):
                column.add(cell)
            if row.origin == MODEL_LABELLED:
                self._model_labelled += 1
            elif row.cell is not None:
                self._labelled.append(number)
                self._cells.append(row.cell)
                self._origins.append(row.origin)
            excerpts.write(json.dumps(_excerpt(row.document)).encode() + b"\n")
        logits = self._logits([row.document for row in rows])
        predicted.write(_predictions(self._task, logits).tobytes())
        decisions: list[Any] = self._task.decide(logits)
        decided.write(_flags(self._task, self._task.labels, decisions).tobytes())
        self._rows += len(rows)

    def _logits(self, documents: Sequence[Document]) -> Tensor:
        encoded = self._model.encode(documents)
        logits = self._model.logits(documents, {"": self._head}, encoded)[""]
        keys = text_keys(documents)
        self._keys.append(keys.numpy())
        unread = are_unread(self._model.tokenizer, documents, encoded)
        for place, key in enumerate(keys.tolist()):
            if unread[place]:
                self._unread.append(self._rows + place)
            if key not in self._learned_keys:
                continue
            if self._learned and key in self._held_out_places:
                logits[place] = self._learned.logits[self._held_out_places[key]]
                self._out_of_fold.append(self._rows + place)
            else:
                self._memorised.append(self._rows + place)
        return logits

    def _tally(self, predicted: Floats, decided: NDArray[np.bool_]) -> Tally:
        task = self._task
        check_spelling(task, self._cells)
        labels = list(task.with_classes_of(self._cells).labels)
        truth: NDArray[Any]
        spread = 1.0
        if isinstance(task, Regression):
            truth = np.array(self._cells, float)[:, None]
            spread = max(task.spread, float(truth.std()) if len(truth) else 0)
        else:
            truth = _flags(task, labels, self._cells)
        return Tally(
            task.kind,
            labels,
            predicted,
            decided,
            np.array(self._labelled, np.intp),
            truth,
            errors_of(self._head),
            np.array(self._origins) if any(self._origins) else None,
            np.concatenate(self._keys),
            np.array(self._out_of_fold, np.intp),
            np.array(self._memorised, np.intp) if self._learned else None,
            np.array(self._unread, np.intp),
            spread,
        )


def _opening(chunks: Iterator[Sequence[CountedRow]]) -> list[Sequence[CountedRow]]:
    """Takes the first chunks. One is enough where there is one text column."""
    opening = []
    for chunk in chunks:
        opening.append(chunk)
        if sum(map(len, opening)) >= _OPENING_ROWS or (chunk and len(chunk[0].document) == 1):
            break
    return opening


def errors_of(head: SavedHead) -> HeldOut | ErrorRate | None:
    task = head.description.task
    if head.learned and len(head.learned.logits):
        targets = head.learned.targets.numpy()
        if not task.has_classes:
            truth = targets[:, None].astype(float) + task.offset
        elif targets.ndim == 1:
            truth = targets[:, None] == np.arange(len(task.labels))
        else:
            truth = targets[:, : len(task.labels)]
        return HeldOut(_predictions(task, head.learned.logits.float()), truth.astype(float))
    evidence = head.summary.evidence if head.summary else None
    if evidence is None or evidence.corrections or not evidence.cut_offs:
        return None
    # The cut-offs leave out the novel rows, so those count as wrong.
    _, kept, wrong = evidence.cut_offs[-1]
    novel = round(kept * evidence.novel_rows / max(1, evidence.rows - evidence.novel_rows))
    return ErrorRate(wrong + novel, kept + novel, evidence.predicted)


def _predictions(task: Task, logits: Tensor) -> Floats:
    if task.has_classes:
        return task.probabilities(logits).double().clamp(min=_LEAST_PROBABILITY).numpy()
    return torch.tensor(task.decide(logits), dtype=torch.float64)[:, None].numpy()


def _flags(task: Task, labels: Sequence[str], cells: Sequence[Cell]) -> NDArray[np.bool_]:
    places = {label: place for place, label in enumerate(labels)}
    flags = np.zeros((len(cells), len(labels)), bool)
    for row, cell in enumerate(cells):
        for label in task.classes(cell):
            flags[row, places[label]] = True
    return flags


def _excerpt(document: Document) -> str:
    text = " | ".join(filter(None, (" ".join(field[: 2 * _CHARACTERS_SHOWN].split()) for field in document)))
    return text if len(text) <= _CHARACTERS_SHOWN else text[:_CHARACTERS_SHOWN] + "…"


@contextmanager
def _scratch_files() -> Iterator[tuple[IO[bytes], IO[bytes], IO[bytes]]]:
    with TemporaryFile() as predicted, TemporaryFile() as decided, TemporaryFile() as excerpts:
        yield predicted, decided, excerpts
