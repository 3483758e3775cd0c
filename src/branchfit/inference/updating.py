"""A head that has learned corrections, and how it compares with the one that it came from."""

from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from branchfit.console import log
from branchfit.data.labelled import Labelled, check_spelling
from branchfit.data.readers.rows import chunks, repeat_key
from branchfit.data.repeats import repeat_groups
from branchfit.data.splits import folds
from branchfit.errors import BranchFitError
from branchfit.evaluation.paired import p_value
from branchfit.fitting.corrections.change import Corrections, changed_readout, changed_summary
from branchfit.fitting.corrections.checking import Move, moves
from branchfit.fitting.corrections.redefinition import Answer, abandoned_answers, redefined_answers
from branchfit.fitting.corrections.solving import fit_change
from branchfit.fitting.summary import HeldOut, evidence
from branchfit.inference.model import Model
from branchfit.nn.readout import Outputs
from branchfit.nn.summary import Evidence
from branchfit.runtime.excerpts import excerpted
from branchfit.store.head import SavedHead
from branchfit.tasks.base import Classes, Metrics, Task
from branchfit.tasks.cell import Cell
from branchfit.text.tokenizer import Document, Ids

MOST_CORRECTIONS = 5000
_FOLDS = 4
_ROWS_TO_SCALE_NOVELTY = 100
_SIGNIFICANCE = 0.05


class RejectedUpdateError(BranchFitError):
    """The new head failed its check against the old one."""


class Compared(NamedTuple):
    """The old head's scores and the new one's, on the same rows."""

    title: str
    rows: int
    old: Metrics
    new: Metrics


def updated_head(
    head: SavedHead,
    tokens: Sequence[Ids],
    outputs: Outputs,
    cells: Sequence[Cell],
    ngrams: bool = True,
    unadapted: Outputs | None = None,
    redefine: Collection[str] = (),
) -> SavedHead:
    """`outputs` are what `head` makes of the corrections. It does not change, and the new one shares its adapter.

    With `unadapted`, the same without the adapter, `drift` takes texts like the corrections as usual from now on.
    `redefine` names the classes that have a new meaning. If any other would be lost, the update is rejected.
    """
    refuse_too_many(len(cells))
    _refuse_unknown(head.description.task, redefine)
    task = head.description.task.with_classes_of(cells)
    given = Corrections(excerpted(tokens, head.description.excerpts), outputs, task.targets(cells))
    redefined = redefined_answers(head.summary, task, given, redefine)
    change = fit_change(head.readout, head.summary, task, given, ngrams, redefined)
    readout = changed_readout(head.readout, change)
    if not all(weights.isfinite().all() for weights in readout.state_dict().values()):
        raise BranchFitError("these corrections give weights that are not finite: check their values")
    summary = head.summary and changed_summary(head.summary, task, given, change, unadapted)
    changes = {"task": task, "corrected": head.description.taxonomy is not None}
    new = SavedHead(head.description.model_copy(update=changes), readout, summary)
    for move in _moved_answers(head, new):
        if move.is_drastic and move.old not in redefined:
            raise RejectedUpdateError(
                f"with these corrections, texts typical of {described(move.old)} would get {described(move.new)}: "
                "check their labels or, if a class has a new meaning, name it to redefine"
            )
    return new


def _moved_answers(old: SavedHead, new: SavedHead) -> list[Move]:
    task = new.description.task
    if not (old.summary and new.summary and isinstance(task, Classes)):
        return []
    clusters = old.summary.clusters
    return moves(task, clusters, new.summary.clusters.outputs.logits[: len(clusters.rows)])


def described(answer: Answer) -> str:
    return " and ".join(repr(label[:40]) for label in answer) or "no label"


def _refuse_unknown(task: Task, redefine: Collection[str]) -> None:
    if redefine and not task.has_classes:
        raise BranchFitError("a regression has no class to redefine: name none")
    unknown = [label for label in redefine if label not in task.labels]
    if unknown:
        known = ", ".join(map(repr, task.labels[:20]))
        raise BranchFitError(f"this head has no class {unknown[0][:40]!r} to redefine: choose from {known}")


def refuse_too_many(rows: int) -> None:
    if rows > MOST_CORRECTIONS:
        raise BranchFitError(
            f"{rows:,} corrections are over the limit of {MOST_CORRECTIONS:,}: train on so many with `branchfit fit`"
        )


class Update:
    def __init__(
        self, model: Model, old: SavedHead, rows: Labelled, ngrams: bool = True, redefine: Collection[str] = ()
    ) -> None:
        old = old.alone()
        rows = _with_latest_labels(rows, old.description.task)
        refuse_too_many(len(rows.cells))
        self._model, self._rows, self._ngrams, self.old = model, rows, ngrams, old
        self._tokens = excerpted(model.tokenizer.encode(rows.documents), old.description.excerpts)
        self._outputs = self._read(old, rows.documents)
        unadapted = self._read(old.without_adapter(), rows.documents) if old.summary and old.summary.unadapted else None
        self.new = updated_head(old, self._tokens, self._outputs, rows.cells, ngrams, unadapted, redefine)
        self.new = replace(self.new, learned=old.learned and old.learned.with_corrections(rows.documents))
        task = self.new.description.task
        self._given = Corrections(self._tokens, self._outputs, task.targets(rows.cells))
        self._named = set(redefine)
        self.redefined = redefined_answers(old.summary, task, self._given, redefine)

    @property
    def added_classes(self) -> dict[str, int]:
        """With the rows that each has."""
        task = self.new.description.task
        rows = Counter(label for cell in self._rows.cells for label in task.classes(cell))
        return {label: rows[label] for label in task.labels[self.old.readout.outputs :]}

    def unasked_moves(self) -> list[Move]:
        return [move for move in _moved_answers(self.old, self.new) if self._named.isdisjoint(move.old + move.new)]

    def kept_answers(self) -> list[Answer]:
        """Those that keep their meaning, though many corrections replace them and hardly any gives them."""
        known = set(self.old.description.task.labels)
        return [
            answer
            for answer, replacement, _ in abandoned_answers(self.new.description.task, self._given)
            if answer and answer not in self.redefined and known.issuperset(replacement)
        ]

    def on_corrections(self) -> Iterator[Compared]:
        task, cells, given = self.new.description.task, self._rows.cells, self._given
        yield self._compared(
            "corrections, once learned", cells, self._outputs.logits, self._read(self.new, self._rows.documents).logits
        )
        parts = list(filter(len, folds(self._rows.documents, task.strata(cells), _FOLDS, seed=0)))
        if len(parts) > 1:
            logits = torch.zeros(len(cells), len(task.labels))
            for fold in parts:
                others = given.rows(sorted(set(range(len(cells))) - set(fold)))
                change = fit_change(self.old.readout, self.old.summary, task, others, self._ngrams, self.redefined)
                logits[fold] = change.logits(self._outputs.rows(fold), given.rows(fold).tokens)
            yield self._compared("corrections, cross-validated", cells, self._outputs.logits, logits)

    def on_other_rows(self, title: str, rows: Labelled, validates: bool = False) -> Compared:
        """Rows that it `validates` on can reject the new head, and give it new cut-offs for review."""
        if not (fresh := _fresh(rows.documents, self._rows.documents)):
            raise BranchFitError(f"every {title} row is one of the corrections, or a near-repeat: give other rows")
        if len(fresh) < len(rows):
            log.warning(f"{title} rows that (nearly) repeat a correction are left out: {len(rows) - len(fresh):,}")
        rows = Labelled([rows.documents[at] for at in fresh], [rows.cells[at] for at in fresh])
        check_spelling(self.new.description.task, rows.cells)
        old, new = (self._read(head, rows.documents) for head in (self.old, self.new))
        compared = self._compared(title, rows.cells, old.logits, new.logits)
        if not validates:
            return compared
        task = self.new.description.task
        targets = task.targets(rows.cells)
        groups = repeat_groups(rows.documents)
        chance = p_value((self.old.description.task, old.logits), (task, new.logits), targets, groups)
        if chance < _SIGNIFICANCE:
            self._reject_if_worse(compared)
        if summary := self.new.summary:
            held_out = HeldOut(new.logits, summary.clusters.distances(new.means), targets)
            renewed = _renewed(summary.evidence, task, held_out.counted_once(groups))
            self.new = replace(self.new, summary=replace(summary, evidence=renewed))
        return compared

    def _reject_if_worse(self, compared: Compared) -> None:
        task = self.new.description.task
        name = task.headline[0] if task.has_classes else "rmse"
        _, _, old, new = compared
        is_worse = new[name] < old[name] if task.has_classes else new[name] > old[name]
        if is_worse:
            form = ".1%" if task.rates else ".4g"
            raise RejectedUpdateError(
                f"the new model is worse than the old on the validation rows, beyond chance ({new[name]:{form}} "
                f"against {old[name]:{form}}), so it was not written: check the labels of both files"
            )

    def _compared(self, title: str, cells: Sequence[Cell], *logits: Tensor) -> Compared:
        tasks = (self.old.description.task, self.new.description.task)
        old, new = (task.metrics(own, task.targets(cells)) for task, own in zip(tasks, logits, strict=True))
        return Compared(title, len(cells), old, new)

    def _read(self, head: SavedHead, documents: Sequence[Document]) -> Outputs:
        parts = chunks(documents, lambda document: document)
        return Outputs.joined(self._model.outputs(part, {"": head})[""] for part in parts)


def _fresh(documents: Sequence[Document], learned: Sequence[Document]) -> list[int]:
    """The positions of those that neither repeat a learned text nor nearly do."""
    keys = set(map(repeat_key, learned))
    firsts = repeat_groups([*learned, *documents])[len(learned) :]
    return [at for at, first in enumerate(firsts) if first >= len(learned) and repeat_key(documents[at]) not in keys]


def _with_latest_labels(rows: Labelled, task: Task) -> Labelled:
    """As in the service. Both labels of a text that was corrected twice would cancel out."""
    meant = [{*task.classes(cell)} if task.has_classes else cell for cell in rows.cells]
    latest = dict(zip(rows.documents, meant, strict=True))
    kept = [at for at, document in enumerate(rows.documents) if meant[at] == latest[document]]
    if len(kept) < len(rows):
        log.warning(f"corrections whose text has another label in a later row are left out: {len(rows) - len(kept):,}")
    return Labelled([rows.documents[at] for at in kept], [rows.cells[at] for at in kept])


def _renewed(old: Evidence, task: Task, held_out: HeldOut) -> Evidence:
    if len(held_out.distances) >= min(old.rows, _ROWS_TO_SCALE_NOVELTY):
        return evidence(task, held_out.distances, held_out)
    # The centile of a few rows is far off, so novelty keeps its scale, and drift the rows that it compares with.
    new = evidence(task, torch.tensor([old.novel_distance], dtype=torch.float64), held_out)
    return new.model_copy(update={"rows": old.rows, "novel_rows": old.novel_rows})
