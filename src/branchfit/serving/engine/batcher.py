"""The one thread that runs the model, in steps of bounded length.

Each step's places are dealt out anew among the jobs, and a text that loses its place keeps what was read of it. Jobs
that are tiny beside the rest also get every other step to themselves.
"""

import threading
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch

from branchfit.serving.engine.jobs import Job, Text, respond
from branchfit.serving.engine.readers import Reader, leading

_ROWS = 64
_SHORT_SHARE = 1 / 200
"""Of all the jobs' tokens. A step of few rows is wasteful, so ordinary traffic should seldom get one."""
_POOLED_STEPS = 4
"""Heads are quicker than the encoder, so they take this many steps' tokens at once."""
_HELD_TOKENS = 250_000
"""Bounds the memory for the states of texts that are being read."""
_MOST_SPARED = 50_000


class Batcher:
    def __init__(self, reader: Reader) -> None:
        self._reader = reader
        self._arrived: list[Job] = []
        self._turns: dict[Job, list[Text]] = {}
        """Each job's texts that have been begun. The first job is the next to lead a batch."""
        self._changed = threading.Condition()
        self._running = False
        self.steps = 0

    def has_worked_since(self, steps: int) -> bool:
        return self.steps != steps or bool(self._turns)

    def submit(self, job: Job) -> None:
        if self._reader.explainer.takes(job):
            self._reader.explainer.submit(job)
            return
        with self._changed:
            self._arrived.append(job)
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
        was_short = False
        while self._running:
            with self._changed:
                self._changed.wait_for(lambda: self._arrived or self._turns or not self._running)
                arrived, self._arrived = self._arrived, []
            self._turns = {job: self._turns.get(job, []) for job in [*self._turns, *arrived] if not job.result.done()}
            batch = [] if was_short else self._dealt(self._short_jobs())
            was_short = bool(batch)
            if not batch and (batch := self._dealt(list(self._turns))):
                self._turns[batch[0].job] = self._turns.pop(batch[0].job)
            self._step(batch)

    def _short_jobs(self) -> list[Job]:
        most = _SHORT_SHARE * sum(job.tokens for job in self._turns)
        return sorted((job for job in self._turns if job.tokens <= most), key=lambda job: job.tokens)

    def _dealt(self, jobs: Sequence[Job]) -> list[Text]:
        """A text from each job, then a second from each, and so on."""
        batch: list[Text] = []
        held = sum(len(text) for texts in self._turns.values() for text in texts)
        for place in range(_ROWS):
            for job in jobs:
                begun = self._turns[job]
                if place == len(begun) and job.unread:
                    tokens = len(job.encoded[job.unread[-1]])
                    # A job leaves as much memory free as its own size, so that a smaller one always finds some.
                    if not held or held + tokens + min(job.tokens, _MOST_SPARED) <= _HELD_TOKENS:
                        begun.append(Text(job, job.unread.pop()))
                        held += tokens
                batch += begun[place : place + 1]
                if len(batch) == _ROWS:
                    return batch
            jobs = [job for job in jobs if place < len(self._turns[job])]
        return batch

    def _step(self, batch: list[Text]) -> None:
        try:
            pooled, early = _POOLED_STEPS * self._reader.step_tokens, set[Text]()
            if unread := [text for text in batch if not text.whole]:
                self.steps += 1
                # These are sure of a place among the pooled tokens, and waiting would save them no work.
                # So their heads run while the encoder reads the others.
                early = _sharing_no_head(batch).intersection(unread, leading(batch, pooled))
                for text in self._reader.advance(unread):
                    text.whole = True
                    if text in early:
                        self._respond([text])
            whole = leading([text for text in batch if text.whole], pooled)
            self._respond([text for text in whole if text not in early])
        except Exception as error:  # Such as running out of memory, which must not end the service.
            for text in batch:
                text.job.fail(error)

    def _respond(self, whole: list[Text]) -> None:
        with self._reader.sharing_cores(sum(len(text) * len(text.sharing.heads) for text in whole)):
            respond(whole, self._reader.widths)
        for text in whole:
            self._turns[text.job].remove(text)


def _sharing_no_head(batch: Sequence[Text]) -> set[Text]:
    texts = Counter(text.job for text in batch)
    jobs = Counter(name for job in texts for name in job.heads)
    return {text for text in batch if texts[text.job] == 1 and all(jobs[name] == 1 for name in text.job.heads)}
