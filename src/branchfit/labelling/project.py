"""A project's folder: its events in SQLite. One is committed before anything else learns of it."""

import errno
import json
import sqlite3
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from typing import Any, Self

from filelock import FileLock, Timeout
from pydantic import TypeAdapter, ValidationError

from branchfit.console import log
from branchfit.data.labels.spellings import look_alike
from branchfit.errors import BranchFitError
from branchfit.files import contents
from branchfit.labelling.labels import Action, AddClass, Event, FileChanged, Labels
from branchfit.labelling.pool import Pool, TextFile

DATABASE = "labels.sqlite"
_LOCK = ".lock"
_FORMAT = 1
_SCHEMA = f"""
BEGIN;
CREATE TABLE facts (name TEXT PRIMARY KEY, value TEXT NOT NULL);
CREATE TABLE events (
    number INTEGER PRIMARY KEY, time TEXT NOT NULL DEFAULT CURRENT_TIMESTAMP,
    labeller TEXT NOT NULL, event TEXT NOT NULL, undone INTEGER NOT NULL DEFAULT 0
);
PRAGMA user_version = {_FORMAT};
COMMIT;
"""
# On a Mac, only `fullfsync` makes the drive empty its own cache.
_DURABLE = "PRAGMA synchronous = EXTRA; PRAGMA fullfsync = ON;"
_EVENTS: TypeAdapter[Event] = TypeAdapter(Event)
# A file is the project's own if it still has this share of a sample of its texts.
_TEXTS_NOTED, _LEAST_SHARED = 200, 0.2


class StorageError(BranchFitError):
    """Nothing was saved."""


class Project:
    """One thread at a time may use it."""

    def __init__(self, folder: Path, database: sqlite3.Connection) -> None:
        self.folder, self._database = folder, database
        with writing_to(folder):
            version = database.execute("PRAGMA user_version").fetchone()[0]
            if version > _FORMAT:
                raise BranchFitError(f"{folder} is a project of a newer BranchFiT: upgrade BranchFiT")
            database.executescript(_DURABLE + ("" if version else _SCHEMA))
            self._facts = {name: json.loads(value) for name, value in database.execute("SELECT * FROM facts")}
        self.labels = self._replay()

    @classmethod
    @contextmanager
    def open(cls, folder: Path) -> Iterator[Self]:
        if folder.is_dir() and not (folder / DATABASE).exists() and contents(folder) - {_LOCK}:
            raise BranchFitError(f"{folder} holds other files, and no project: name a new folder with --project")
        with ExitStack() as stack:
            with writing_to(folder):
                folder.mkdir(parents=True, exist_ok=True)
                try:
                    stack.enter_context(FileLock(folder / _LOCK, timeout=2))
                except Timeout:
                    raise BranchFitError(
                        f"another command has {folder} open: use its page, where several people can label at once"
                    ) from None
                database = sqlite3.connect(folder / DATABASE, isolation_level=None, check_same_thread=False)
            yield cls(folder, stack.enter_context(closing(database)))

    @classmethod
    @contextmanager
    def start(cls, folder: Path) -> Iterator[Self]:
        """Open it. If it is new, and the caller fails before anyone has used it, nothing of it is left behind."""
        with writing_to(folder):
            new_folders = [path for path in (folder, *folder.parents) if not path.exists()]
            is_new = not (folder / DATABASE).exists()
        is_unwanted = False
        try:
            with cls.open(folder) as project:
                try:
                    yield project
                except BaseException:
                    is_unwanted = is_new and project._is_unused()
                    raise
        finally:
            if is_unwanted:
                with suppress(OSError):
                    (folder / DATABASE).unlink()
                    (folder / _LOCK).unlink(missing_ok=True)
                    for path in new_folders:
                        path.rmdir()

    def _is_unused(self) -> bool:
        with writing_to(self.folder):
            has_actions = self._database.execute("SELECT 1 FROM events WHERE labeller != ''").fetchone()
            return not has_actions and {path.name for path in self.folder.iterdir()} <= {DATABASE, _LOCK}

    def take_up(self, file: TextFile, classes: Mapping[str, str]) -> Pool:
        """Read the file, and record what is new in it and in `classes`."""
        self._refuse_to_share_files(file)
        reading = {"--text": list(file.text), "--task": [file.task], "--label": list(file.label)}
        for option, theirs in self._facts.get("reading", {}).items() if self.labels.by_key else ():
            # Without their column the file's labels would seem emptied, and on its return they would undo corrections.
            if theirs != reading[option] and (option != "--label" or self.labels.in_file):
                words = " ".join(f"{option} {value}" for value in theirs)
                raise BranchFitError(f"{self.folder} was labelled with {words}: give that, or another --project")
        labels, noted = self.labels, self._facts.get("texts", [])
        pool = Pool.read(file, {*labels.by_key, *labels.in_file, *noted})
        if labels.by_key and sum(key in pool.places for key in noted) < _LEAST_SHARED * len(noted):
            raise BranchFitError(
                f"{self.folder} was made for {self._facts['file']}, and {file.location} has few of its texts: "
                "name another folder with --project"
            )
        self._note({"reading": reading, "file": file.location, "texts": pool.keys[:_TEXTS_NOTED]})
        named = self._facts.get("classes", {})
        for name, description in classes.items():
            # What the page has made of a class since counts for more than the same command again.
            if named.get(name) != description and (name not in labels.classes or description):
                self.record(AddClass(name=name, description=description))
        self._note({"classes": named | dict(classes)})
        given = pool.given_as(labels.classes)
        keys = [key for key in labels.in_file | given if key in pool.places]
        # Another spelling is no new label, and must not replace a correction from the page.
        changed = {key: given.get(key) for key in keys if not look_alike(given.get(key), labels.in_file.get(key))}
        if changed:
            before = {key: labels.by_key[key] for key in changed if key in labels.by_key}
            self.record(FileChanged(cells=changed))
            if replaced := sum(
                (old.origin != "file" or old.reviewed) and labels.cell(key) != old.cell for key, old in before.items()
            ):
                log.warning(f"labels from the page that newer ones in {file.location} replace: {replaced:,}")
        if gone := sum(key not in pool.places for key in labels.by_key):
            log.warning(f"{gone:,} labelled texts are no longer in the file. Their labels are kept, and not used")
        return pool

    def _refuse_to_share_files(self, file: TextFile) -> None:
        """Finishing would replace the user's file, or the next start would read the exports as more rows."""
        source, place = file.source(), Path(file.location).expanduser().resolve()
        if self.folder.resolve().is_relative_to(place) or any(
            source.includes(own.stat()) for own in self.folder.iterdir() if own.is_file()
        ):
            raise BranchFitError(
                f"{file.location} includes files that the project {self.folder} writes: "
                "copy the texts elsewhere, or name a --project outside them"
            )

    def record(self, event: Event, labeller: str = "") -> None:
        with writing_to(self.folder):
            self._database.execute(
                "INSERT INTO events (labeller, event) VALUES (?, ?)", (labeller, event.model_dump_json())
            )
        self.labels.apply(event)

    def undo(self, labeller: str) -> Action | None:
        """Take back that person's last event, and give it."""
        with writing_to(self.folder):
            query = "SELECT number, event FROM events WHERE labeller = ? AND NOT undone ORDER BY number DESC LIMIT 1"
            if not (last := self._database.execute(query, [labeller]).fetchone()):
                return None
            self._database.execute("UPDATE events SET undone = 1 WHERE number = ?", last[:1])
        self.labels = self._replay()
        event = _EVENTS.validate_json(last[1])
        return None if isinstance(event, FileChanged) else event

    def _replay(self) -> Labels:
        with writing_to(self.folder):
            rows = self._database.execute("SELECT event FROM events WHERE NOT undone ORDER BY number").fetchall()
            return Labels(_EVENTS.validate_json(event) for (event,) in rows)

    def _note(self, facts: dict[str, Any]) -> None:
        with writing_to(self.folder):
            self._database.executemany(
                "INSERT OR REPLACE INTO facts VALUES (?, ?)",
                [(name, json.dumps(value)) for name, value in facts.items()],
            )
        self._facts |= facts


@contextmanager
def writing_to(folder: Path) -> Iterator[None]:
    try:
        yield
    except (sqlite3.OperationalError, OSError) as error:
        codes = getattr(error, "sqlite_errorcode", None), getattr(error, "errno", None)
        full = codes[0] == sqlite3.SQLITE_FULL or codes[1] in (errno.ENOSPC, errno.EDQUOT)
        fix = "free some space" if full else "check its space and permissions, or name another with --project"
        raise StorageError(f"cannot write to {folder} ({'the disk is full' if full else error}): {fix}") from None
    except (sqlite3.DatabaseError, ValidationError):
        raise StorageError(
            f"{folder / DATABASE} is damaged: restore it from a copy, or name another --project"
        ) from None
