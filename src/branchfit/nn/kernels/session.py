"""ONNX Runtime's sessions, in a form that can be copied, pickled and forked, and how they share cores with PyTorch."""

import os
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any
from weakref import WeakKeyDictionary

import torch
from numpy.typing import NDArray

from branchfit.runtime.sessions import open_session

# Apart from their owners, so that a model can be copied and pickled. A forked child has none of a
# session's threads, and would hang as it freed it, so all are closed first and opened again when needed.
_OPEN: "WeakKeyDictionary[Session, Any]" = WeakKeyDictionary()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_OPEN.clear)
_LENT: ContextVar[int | None] = ContextVar("lent", default=None)
_LENDING, _LENDERS = threading.Lock(), list[int]()


def engine_threads() -> int:
    return _LENT.get() or torch.get_num_threads()


@contextmanager
def cores_lent_to_engine() -> Iterator[None]:
    """For small work. After any that they share, PyTorch's threads spin for milliseconds, and halve our speed."""
    with _LENDING:
        # A new thread starts from the count that any thread set last, which may be another lender's 1.
        count = max([torch.get_num_threads(), *_LENDERS])
        _LENDERS.append(count)
        torch.set_num_threads(1)
    token = _LENT.set(count)
    try:
        yield
    finally:
        _LENT.reset(token)
        with _LENDING:
            torch.set_num_threads(count)
            _LENDERS.remove(count)


class Session:
    def __init__(self, model: bytes, keeps_memory: bool = False, threads: int | None = None) -> None:
        """`keeps_memory` saves allocating at each call, and suits a model whose calls have a bounded size."""
        self._model, self._keeps_memory, self._threads = model, keeps_memory, threads

    def opened(self) -> Any:
        return _OPEN.get(self) or _OPEN.setdefault(self, self._open())

    def run(self, outputs: Sequence[str] | None, feed: Mapping[str, NDArray[Any]]) -> list[NDArray[Any]]:
        return list(self.opened().run(outputs, feed))

    def _open(self) -> Any:
        # Our graphs are written as they should run, and its own fusions would only slow the start.
        return open_session(self._model, self._threads or engine_threads(), as_written=True, adjust=self._adjust)

    def _adjust(self, options: Any) -> None:
        # Each session has its own threads, which must not hold cores while it is idle.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        options.enable_cpu_mem_arena = self._keeps_memory
        options.enable_mem_pattern = False
