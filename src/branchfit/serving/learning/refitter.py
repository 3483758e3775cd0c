"""The thread that turns stored feedback into new versions, one head at a time and at a pace that spares predictions."""

import threading
import time
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import cast

import numpy as np
import torch

from branchfit.inference.updating import RejectedUpdateError, updated_head
from branchfit.nn.readout import Outputs
from branchfit.serving.engine.batcher import Batcher
from branchfit.serving.engine.jobs import Job
from branchfit.serving.learning.heads import LearnedHeads, Refit
from branchfit.serving.learning.store import Record, Row
from branchfit.store.head import SavedHead

PAUSE_SECONDS = 0.5
"""Feedback that arrives within it shares a refit."""
RETRY_SECONDS = 30
_REST = 6
"""While predictions run, a refit is followed by a rest of this many times its length."""
_TEXTS_AT_ONCE, _TEXTS_A_TURN = 8, 256
"""The first leaves most of a batch to predictions. The second lets other heads go in between."""


class Refitter:
    def __init__(self, heads: LearnedHeads, batcher: Batcher) -> None:
        self._heads, self._batcher = heads, batcher
        self._stop = threading.Event()
        self._last_turn: dict[int, float] = {}
        self._failed: dict[int, tuple[Record, object]] = {}
        """What stood when a refit failed. It is tried again at once if that changes."""
        self.outcomes = Counter({"learned": 0, "rejected": 0, "failed": 0})

    @contextmanager
    def running(self) -> Iterator[None]:
        """Within `Batcher.running`."""
        thread = threading.Thread(target=self._work, daemon=True)
        thread.start()
        try:
            yield
        finally:
            self._stop.set()
            thread.join()

    def _work(self) -> None:
        idle_at: tuple[object, object] = (None, None)
        while not self._stop.wait(PAUSE_SECONDS):
            now = (self._heads.records, self._heads.heads)
            # Thousands of heads are gone through only after a change.
            if now[0] is not idle_at[0] or now[1] is not idle_at[1]:
                while not self._stop.is_set() and (record := self._next()):
                    self._take_turn(record)
                if not self._heads.due():
                    idle_at = now

    def _next(self) -> Record | None:
        """New feedback goes before a new base, which can make thousands of heads due."""
        ready = [record for record in self._heads.due() if self._is_ready(record)]
        return min(ready, key=lambda record: (not record.pending, self._last_turn.get(record.id, 0)), default=None)

    def _is_ready(self, record: Record) -> bool:
        stuck = self._failed.get(record.id) == self._standing(record)
        waited = time.monotonic() - self._last_turn.get(record.id, -np.inf)
        return waited >= (RETRY_SECONDS if stuck else PAUSE_SECONDS)

    def _standing(self, record: Record) -> tuple[Record, object]:
        return record, self._heads.base_digest(record)

    def _take_turn(self, record: Record) -> None:
        self._failed.pop(record.id, None)
        standing, steps, started = self._standing(record), self._batcher.steps, time.monotonic()
        try:
            if refit := self._heads.begin_refit(record):
                rows = {row.id: row for row in _with_known_labels(refit.base, [*refit.rows, *refit.unrejected])}
                unread = [row for row in rows.values() if row.outputs is None]
                read = self._read(refit, unread[:_TEXTS_A_TURN])
                steps, started = self._batcher.steps, time.monotonic()
                if len(read) == len(unread):
                    self._learn(refit, read)
        except Exception as error:  # The old version goes on serving, and other heads go on learning.
            self._failed[record.id] = standing
            self.outcomes["failed"] += 1
            self._heads.fail(record, error)
        self._last_turn[record.id] = ended = time.monotonic()
        if self._batcher.has_worked_since(steps):
            self._stop.wait(_REST * (ended - started))

    def _learn(self, refit: Refit, read: Mapping[int, bytes]) -> None:
        """New feedback may bear out the rows that were rejected. If it does not, they must not hold it up."""
        attempts = [refit.rows]
        if any(row.rejected for row in refit.rows):
            attempts.append(refit.unrejected)
        for attempt in attempts:
            known = _with_known_labels(refit.base, attempt)
            rows = [row._replace(outputs=row.outputs or read[row.id]) for row in known]
            try:
                head = _fitted(refit.base, rows, refit.redefine)
            except RejectedUpdateError as error:
                reason = str(error)
            else:
                self.outcomes["learned"] += self._heads.end_refit(refit, head, rows)
                return
        self.outcomes["rejected"] += self._heads.reject(refit, reason)

    def _read(self, refit: Refit, rows: Sequence[Row]) -> dict[int, bytes]:
        """The base's outputs for these rows, which wait their turn in the queue like any request."""
        read: dict[int, bytes] = {}
        for start in range(0, len(rows), _TEXTS_AT_ONCE):
            if self._stop.is_set():
                break
            own = rows[start : start + _TEXTS_AT_ONCE]
            self._batcher.submit(job := Job({"": refit.base}, (), [row.tokens for row in own], raw=True))
            for row, result in zip(own, job.result.result(), strict=True):
                read[row.id] = torch.cat(cast(Outputs, result[""]), 1).numpy().astype("<f4").tobytes()
        if read:
            self._heads.keep_outputs(refit, read)
        return read


def _with_known_labels(base: SavedHead, rows: Sequence[Row]) -> list[Row]:
    """A new base may lack a label. Its rows stay stored, in case the label comes back."""
    task = base.description.task
    known = set(task.labels)
    return [row for row in rows if known.issuperset(task.classes(row.cell))]


def _fitted(base: SavedHead, rows: Sequence[Row], redefine: Sequence[str]) -> SavedHead:
    if not rows:
        return base
    values = torch.from_numpy(np.stack([np.frombuffer(row.outputs or b"", "<f4") for row in rows]))
    outputs = Outputs(*values.tensor_split([base.readout.outputs], 1))
    redefine = [label for label in redefine if label in base.description.task.labels]
    return updated_head(base, [row.tokens for row in rows], outputs, [row.cell for row in rows], redefine=redefine)
