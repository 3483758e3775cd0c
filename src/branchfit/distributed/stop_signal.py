"""Signals and the time limit. A handler only sets a flag: saving inside one deadlocks uneven ranks."""

import signal
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from types import FrameType

import torch

from branchfit.distributed.ranks import Ranks
from branchfit.run.stop import Stop

_REASONS = {"SIGUSR1": Stop.REQUEUE, "SIGUSR2": Stop.PRUNED, "SIGINT": Stop.INTERRUPT, "SIGTERM": Stop.TERMINATE}
# Windows has no SIGUSR1 or SIGUSR2.
SIGNALS = {getattr(signal, name): reason for name, reason in _REASONS.items() if hasattr(signal, name)}


@contextmanager
def handling(numbers: Iterable[int], handler: Callable[[int, FrameType | None], None]) -> Iterator[None]:
    """Take over these signals, and give them back afterwards. Only the main thread may."""
    in_main_thread = threading.current_thread() is threading.main_thread()
    previous = {number: signal.signal(number, handler) for number in numbers if in_main_thread}
    try:
        yield
    finally:
        for number, former in previous.items():
            signal.signal(number, former)


class StopSignal:
    def __init__(self, ranks: Ranks, max_time: float | None, device: torch.device | None = None) -> None:
        """The ranks vote on `device`, since gloo's ring takes two hops for every rank, and NCCL's tree far fewer."""
        self._ranks, self._device = ranks, device
        self._deadline = time.monotonic() + (max_time or float("inf"))
        self._asked: set[Stop] = set()

    def listening(self, *reasons: Stop) -> AbstractContextManager[None]:
        """Note the signals for these reasons, or for all."""
        return handling([number for number, reason in SIGNALS.items() if reason in (reasons or Stop)], self._note)

    def ask(self, reason: Stop) -> None:
        """Stop at the end of the next step. One rank's asking is enough."""
        self._asked.add(reason)

    def _note(self, number: int, frame: FrameType | None) -> None:
        if SIGNALS[number] is Stop.INTERRUPT and Stop.INTERRUPT in self._asked and self._ranks.world_size == 1:
            raise KeyboardInterrupt
        self._asked.add(SIGNALS[number])

    def agree(self, wants_checkpoint: bool = False) -> tuple[Stop | None, bool]:
        """Whether to stop, and whether to save: the same answer on every rank."""
        if time.monotonic() >= self._deadline:
            self._asked.add(Stop.TIME_LIMIT)
        votes: list[int] = [wants_checkpoint, *(reason in self._asked for reason in Stop)]
        if self._ranks.world_size > 1:
            votes = self._ranks.all_reduce(torch.tensor(votes, dtype=torch.int32, device=self._device)).tolist()
        return max((reason for reason in Stop if votes[reason]), default=None), any(votes)
