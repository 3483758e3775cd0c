"""The heads in a model's folder, kept in step with their files.

The folder is polled, since network and container volumes send no notice of changes.
"""

import os
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from branchfit.console import log
from branchfit.errors import BranchFitError, listing
from branchfit.inference.model import Model
from branchfit.store.head import SavedHead, head_files

POLL_SECONDS = 0.5
_POLLING_SHARE = 0.02
"""Of one core. A folder of many thousand heads is looked at less often."""

Stamp = tuple[int, ...]


class Heads(NamedTuple):
    """Replaced whole and never changed, so that a request sees one version of each head."""

    loaded: Mapping[str, SavedHead]
    refused: Mapping[str, str]
    """Why a file was not loaded. The head's last good version, if there was one, stays in `loaded`."""
    default: str | None = None
    """For a request that names none."""


class HeadFolder:
    def __init__(self, model: Model, default: str | None = None) -> None:
        self._model, self._named_default = model, default
        self.heads = Heads({}, {}, default)
        self._read: dict[str, Stamp] = {}
        self._seen, self._seconds_a_look = self._stamps(), 0.0
        self.refresh(announce=False)

    @contextmanager
    def watched(self) -> Iterator[None]:
        stop = threading.Event()

        def watch() -> None:
            while not stop.wait(max(POLL_SECONDS, self._seconds_a_look / _POLLING_SHARE)):
                try:
                    self.refresh()
                except OSError as error:
                    log.warning(f"the heads' folder cannot be read, so the loaded heads stay: {error}")
                    stop.wait(30)

        threading.Thread(target=watch, daemon=True).start()
        try:
            yield
        finally:
            stop.set()

    def refresh(self, announce: bool = True) -> None:
        """Read the files that have changed, but stood still since the last look: one being copied has not."""
        started = time.thread_time()
        before, now = self._seen, self._stamps()
        self._seen, self._seconds_a_look = now, time.thread_time() - started
        due = {file: stamp for file, stamp in now.items() if self._read.get(file) != stamp == before.get(file)}
        if not due and self._read.keys() <= now.keys():
            return
        paths = {name: path for name, path in head_files(self._model.folder).items() if path.name in now}
        loaded = {name: head for name, head in self.heads.loaded.items() if name in paths}
        refused = {name: reason for name, reason in self.heads.refused.items() if name in paths}
        for name in self.heads.loaded.keys() - paths:
            log.info(f"Removed the head {name!r}")
        for name, path in paths.items():
            if path.name not in due:
                continue
            try:
                loaded[name] = self._model.load_head(path)
            except Exception as error:  # Whatever one file holds, the others keep serving.
                refused[name] = reason_refused(error, path)
                kept = ", and kept its last good version" if name in loaded else ""
                log.warning(f"refused the head {name!r}{kept}: {refused[name]}")
            else:
                refused.pop(name, None)
                if announce:
                    log.info(f"Loaded the head {name!r}")
                if lost := _lost_classes(self.heads.loaded.get(name), loaded[name]):
                    log.warning(
                        f"the new file of {name!r} lacks the class {listing(lost)}, which the old one had: "
                        "to teach a head and keep its classes, use `branchfit update`"
                    )
        self._read = {file: stamp for file, stamp in self._read.items() if file in now} | due
        self.heads = Heads(dict(sorted(loaded.items())), refused, self._named_default or self._default(loaded))

    def _default(self, loaded: Mapping[str, SavedHead]) -> str | None:
        """The head that was last alone, so that its clients go on working when a second appears."""
        if len(loaded) == 1:
            return next(iter(loaded))
        if self.heads.default not in loaded:
            return None
        if len(self.heads.loaded) == 1:
            log.warning(
                f"requests that name no head still go to {self.heads.default!r}: "
                "give --default-head when you next start the service, or they will be refused"
            )
        return self.heads.default

    def _stamps(self) -> dict[str, Stamp]:
        stamps: dict[str, Stamp] = {}
        with suppress(FileNotFoundError), os.scandir(self._model.folder / "heads") as entries:
            for entry in entries:
                with suppress(FileNotFoundError):
                    if entry.is_file():
                        status = entry.stat()
                        # `cp -p` and rsync keep the time of modification, but not that of change.
                        stamps[entry.name] = (status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
        return stamps


def _lost_classes(old: SavedHead | None, new: SavedHead) -> list[str]:
    kept = {*new.description.task.labels}
    had = old.description.task.labels if old and old.description.task.has_classes else ()
    return [label for label in had if label not in kept]


def reason_refused(error: Exception, path: Path) -> str:
    """Clients see this, so it names the file but not its folder."""
    if isinstance(error, BranchFitError):
        return str(error).replace(str(path), path.name)
    return f"{path.name} cannot be loaded ({type(error).__name__}): check its permissions, or copy it again"
