"""Messages and progress, on standard error."""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from datetime import timedelta

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, TextColumn, TimeRemainingColumn
from rich.progress import Progress as Bar

log = logging.getLogger("branchfit")
_stderr = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)
_SECONDS_BETWEEN_LINES = 30

Advance = Callable[[int, str], None]
Progress = Callable[[str, int], AbstractContextManager[Advance]]
"""Shows work with this title and total, as `progress` does."""


def printable(text: str) -> str:
    """Escape what a terminal would obey, so that users' text stays text."""
    return "".join(c if c.isprintable() or c in "\u200c\u200d" else ascii(c)[1:-1] for c in text)


class _Handler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        prefix, style = {logging.WARNING: ("warning: ", "yellow"), logging.ERROR: ("error: ", "red")}.get(
            record.levelno, ("", None)
        )
        _stderr.print(prefix + printable(record.getMessage()), style=style)


def show_messages(level: int = logging.INFO) -> None:
    log.handlers = [_Handler()]
    log.setLevel(level)
    log.propagate = False


@contextmanager
def progress(title: str, total: int, done: int = 0) -> Iterator[Advance]:
    """Yield `advance(amount, note)`. A terminal gets a bar; a log file gets a line now and then."""
    if not (_stderr.is_terminal and log.isEnabledFor(logging.INFO)):
        yield _progress_lines(title, total, done)
        return
    columns = (
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        MofNCompleteColumn(),
        TimeRemainingColumn(),
        TextColumn("left  {task.fields[note]}", markup=False),
    )
    with Bar(*columns, console=_stderr, transient=True, redirect_stdout=False) as bar:
        task = bar.add_task(printable(title), total=total, completed=done, note="")
        yield lambda amount, note: bar.update(task, advance=amount, note=note)


def time_left(started: float, done: int, remaining: int) -> timedelta:
    """At the pace since `started`, by the monotonic clock."""
    return timedelta(seconds=round((time.monotonic() - started) * remaining / done))


def _progress_lines(title: str, total: int, first: int) -> Advance:
    started = time.monotonic()
    done, due = first, started + 2

    def advance(amount: int, note: str) -> None:
        nonlocal done, due
        done += amount
        now = time.monotonic()
        if now >= due and done > first:
            due = now + _SECONDS_BETWEEN_LINES
            left = time_left(started, done - first, total - done)
            log.info(f"{title}: {done:,}/{total:,}, {left} left  {note}".rstrip())

    return advance
