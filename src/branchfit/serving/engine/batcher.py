"""The one thread that runs the model. Jobs take turns to fill its batch, so a large one holds up no other."""

import threading
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from branchfit.serving.engine.jobs import Job, Text, respond
from branchfit.serving.engine.readers import Reader

_ROWS = 64
_ROWS_FOR_ONE_JOB = 48
"""Leaves room for a newcomer beside a job of long texts."""
_HELD_TOKENS = 250_000
"""Bounds the memory for the states of texts that are being read."""


class Batcher:
    def __init__(self, reader: Reader) -> None:
        self._reader = reader
        self._waiting: deque[Job] = deque()
        self._changed = threading.Condition()
        self._running = False

    def submit(self, job: Job) -> None:
        with self._changed:
            self._waiting.append(job)
            self._changed.notify()

    @contextmanager
    def running(self) -> Iterator[None]:
        self._running = True
        thread = threading.Thread(target=self._work, daemon=True)
        thread.start()
        try:
            yield
        finally:
            with self._changed:
                self._running = False
                self._changed.notify()
            thread.join()

    @torch.inference_mode()
    def _work(self) -> None:
        batch: list[Text] = []
        while self._running:
            with self._changed:
                batch = self._filled([text for text in batch if not text.job.result.done()])
                if not batch:
                    self._changed.wait_for(lambda: self._waiting or not self._running)
                    continue
            batch = self._step(batch)

    def _step(self, batch: list[Text]) -> list[Text]:
        """Gives the texts that need more steps."""
        try:
            whole = self._reader.advance(batch)
            respond(whole, self._reader.widths)
        except Exception as error:  # Such as running out of memory, which must not end the service.
            for text in batch:
                text.job.fail(error)
            return []
        return [text for text in batch if text not in whole]

    def _filled(self, batch: list[Text]) -> list[Text]:
        held, passed_over = sum(map(len, batch)), []
        while self._waiting and len(batch) < _ROWS:
            job = self._waiting.popleft()
            if job.result.done() or not job.unread:
                continue
            tokens = len(job.encoded[job.unread[-1]])
            if batch and (held + tokens > _HELD_TOKENS or sum(text.job is job for text in batch) >= _ROWS_FOR_ONE_JOB):
                passed_over.append(job)
                continue
            batch.append(Text(job, job.unread.pop()))
            held += tokens
            self._waiting.append(job)
        self._waiting.extendleft(reversed(passed_over))
        return batch
