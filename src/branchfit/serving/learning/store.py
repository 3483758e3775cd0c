"""The learn folder: corrections in SQLite, and a file for each kept version of a head.

A head's corrections are a log, and a version is a place in that log. A file is written before the row that names it
and removed after it, so a kill leaves at worst a stray file, which the next start removes.
"""

import errno
import json
import os
import secrets
import sqlite3
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
from filelock import FileLock, Timeout

from branchfit.errors import BranchFitError
from branchfit.files import contents, digest, remove
from branchfit.inference.updating import MOST_CORRECTIONS
from branchfit.store.head import SavedHead, save_head
from branchfit.tasks.cell import Cell
from branchfit.text.tokenizer import Document, Ids

DATABASE = "feedback.sqlite"
OWNER_TOKEN = "owner.token"
_VERSIONS = "versions"
KEPT_VERSIONS, _KEPT_DAYS = 10, 7
_FORMAT_1 = """
CREATE TABLE encoder (fingerprint TEXT NOT NULL);
CREATE TABLE heads (
    id INTEGER PRIMARY KEY AUTOINCREMENT, name TEXT NOT NULL UNIQUE, base TEXT NOT NULL, has_copy INTEGER NOT NULL,
    form TEXT NOT NULL, version INTEGER NOT NULL DEFAULT 0, highest_version INTEGER NOT NULL DEFAULT 0,
    last_row INTEGER NOT NULL DEFAULT 0, base_digest TEXT NOT NULL DEFAULT ''
);
CREATE TABLE corrections (
    id INTEGER PRIMARY KEY AUTOINCREMENT, head INTEGER NOT NULL REFERENCES heads ON DELETE CASCADE, key TEXT NOT NULL,
    time TEXT NOT NULL DEFAULT (strftime('%Y-%m-%dT%H:%M:%SZ', 'now')), label TEXT NOT NULL, read_by TEXT,
    text TEXT NOT NULL, tokens BLOB NOT NULL, outputs BLOB
);
CREATE INDEX corrections_by_text ON corrections (head, key);
CREATE TABLE versions (
    head INTEGER NOT NULL REFERENCES heads ON DELETE CASCADE, number INTEGER NOT NULL,
    time TEXT NOT NULL DEFAULT (strftime('%Y-%m-%dT%H:%M:%SZ', 'now')), last_row INTEGER NOT NULL DEFAULT 0,
    corrections INTEGER NOT NULL DEFAULT 0, left_out INTEGER NOT NULL DEFAULT 0, PRIMARY KEY (head, number)
);
"""
_FORMAT_2 = """
ALTER TABLE heads ADD needs_token INTEGER NOT NULL DEFAULT 0;
UPDATE heads SET needs_token = (name = base);
ALTER TABLE heads ADD rejection TEXT;
ALTER TABLE corrections ADD rejected INTEGER NOT NULL DEFAULT 0;
CREATE TABLE redefinitions (
    head INTEGER NOT NULL REFERENCES heads ON DELETE CASCADE, label TEXT NOT NULL, last_row INTEGER NOT NULL,
    PRIMARY KEY (head, label)
);
"""
_MIGRATIONS = (_FORMAT_1, _FORMAT_2)
"""Each leads from the format before it to its own. A new folder takes them all."""
_RECORDS = """
SELECT id, name, base, has_copy, form, version, heads.last_row, base_digest, needs_token, rejection, (
    SELECT count(*) FROM corrections
    WHERE head = heads.id AND id > versions.last_row AND id <= heads.last_row AND NOT rejected
) FROM heads JOIN versions ON head = heads.id AND number = version
"""
# The rows that count at one place in the log: the newest texts, each with its latest label.
_IN_FORCE = """
SELECT max(id) FROM corrections WHERE head = ? AND id <= ? AND rejected <= ? GROUP BY key ORDER BY 1 DESC LIMIT ?
"""


class StorageError(BranchFitError):
    """Nothing was changed."""


class Record(NamedTuple):
    """What is stored of a head that has had feedback."""

    id: int
    name: str
    base: str
    has_copy: bool
    """Whether it is refitted from a copy of its base, kept as version 0, and not from a file in the model's folder."""
    form: str
    """The task and the fields that its corrections were given for."""
    version: int
    """The one in service. Version 0 is the base."""
    last_row: int
    """Later rows were set aside when a version was restored."""
    base_digest: str
    """Of the base, when that version was put in service or its successor was rejected."""
    needs_token: bool
    """Whether a client with a token started it, so that no client without one may teach it."""
    rejection: str | None
    """Why the last refit gave no version."""
    pending: int
    """Rows that no refit has yet learned or rejected."""


class Origin(NamedTuple):
    """How a new head starts."""

    base: str
    form: str
    copy: SavedHead | None
    needs_token: bool


class Correction(NamedTuple):
    document: Document
    tokens: Ids
    cell: Cell


class Row(NamedTuple):
    id: int
    tokens: Ids
    cell: Cell
    outputs: bytes | None
    """What the base makes of the text, so that a refit reads only new ones."""
    rejected: bool
    """Whether the head that it first went into failed its check, and none has learned it since."""


class FeedbackStore:
    """One thread at a time may use it."""

    def __init__(self, folder: Path, database: sqlite3.Connection, fingerprint: str) -> None:
        self.folder, self._database = folder, database
        self._files: set[Path] = set()
        """Those that the transaction under way found or wrote."""
        with _storage(folder):
            # With no write-ahead log, nothing that is deleted lingers in a second file.
            database.executescript(
                "PRAGMA journal_mode = DELETE; PRAGMA synchronous = EXTRA; PRAGMA secure_delete = ON;"
                "PRAGMA foreign_keys = ON; PRAGMA fullfsync = ON;"
            )
            self._check_and_migrate(fingerprint)
            (folder / _VERSIONS).mkdir(exist_ok=True)
            kept = {self.file(*version) for version in self._all("SELECT head, number FROM versions")}
            for path in {*(folder / _VERSIONS).iterdir()} - kept:
                remove(path)
            self.records = {record.name: record for record in map(Record._make, self._all(_RECORDS))}

    @classmethod
    @contextmanager
    def open(cls, folder: Path, fingerprint: str) -> Iterator[Self]:
        with ExitStack() as stack:
            with _storage(folder):
                folder.mkdir(0o700, parents=True, exist_ok=True)
                names = contents(folder) - {".lock", "lost+found"}
                if names and DATABASE not in names:
                    raise BranchFitError(f"{folder} holds other files, and no feedback: name a new folder with --learn")
                try:
                    stack.enter_context(FileLock(folder / ".lock", timeout=1))
                except Timeout:
                    raise BranchFitError(
                        f"another service is learning in {folder}: stop it, or name another folder with --learn"
                    ) from None
                database = sqlite3.connect(folder / DATABASE, isolation_level=None, check_same_thread=False)
            yield cls(folder, stack.enter_context(closing(database)), fingerprint)

    def _check_and_migrate(self, fingerprint: str) -> None:
        [(version,)] = self._all("PRAGMA user_version")
        if version > len(_MIGRATIONS):
            raise BranchFitError(f"{self.folder} was written by a newer BranchFiT: upgrade BranchFiT")
        if version and self._all("SELECT fingerprint FROM encoder") != [(fingerprint,)]:
            raise BranchFitError(
                f"{self.folder} holds heads for another encoder: serve its own model, or give --learn a new folder"
            )
        if version < len(_MIGRATIONS):
            steps = "".join(_MIGRATIONS[version:])
            self._database.executescript(f"BEGIN; {steps} PRAGMA user_version = {len(_MIGRATIONS)};")
            if not version:
                self._all("INSERT INTO encoder VALUES (?)", fingerprint)
            self._database.commit()

    def owner_token(self) -> str:
        """For a service that was given no token. It is made once, and only the folder's owner can read it."""
        path = self.folder / OWNER_TOKEN
        with _storage(self.folder):
            path.touch(0o600)
            if not path.read_bytes().strip():
                path.write_text(secrets.token_hex(16), encoding="ascii")
            return path.read_text(encoding="latin-1").strip()

    def file(self, head: int, version: int) -> Path:
        """By number, so that no user's words become a path."""
        return self.folder / _VERSIONS / f"{head}-{version}.safetensors"

    def add(self, name: str, corrections: Sequence[Correction], redefine: Collection[str], origin: Origin) -> None:
        """`origin` is used only for a head that is new."""
        with self._changing(name):
            if record := self.records.get(name):
                head = record.id
                self._drop_set_aside(record)
            else:
                query = "INSERT INTO heads (name, base, has_copy, form, needs_token) VALUES (?, ?, ?, ?, ?)"
                values = (name, origin.base, origin.copy is not None, origin.form, origin.needs_token)
                head = self._database.execute(query, values).lastrowid or 0
                self._all("INSERT INTO versions (head, number) VALUES (?, 0)", head)
                if origin.copy:
                    self._write(self.file(head, 0), origin.copy)
            self._database.executemany(
                "INSERT INTO corrections (head, key, text, label, tokens) VALUES (?, ?, ?, ?, ?)",
                [
                    (head, digest(document)[:32], _json(document), _json(cell), tokens.astype("<i4").tobytes())
                    for document, tokens, cell in corrections
                ],
            )
            self._all("UPDATE heads SET last_row = last_insert_rowid() WHERE id = ?", head)
            # At its place in the log, so that restoring an earlier version takes it back.
            query = "INSERT OR IGNORE INTO redefinitions SELECT id, ?, last_row FROM heads WHERE id = ?"
            self._database.executemany(query, [(label, head) for label in redefine])

    def redefined(self, record: Record) -> list[str]:
        """The classes that its feedback said now mean something else."""
        query = "SELECT label FROM redefinitions WHERE head = ? AND last_row <= ? ORDER BY label"
        return [label for (label,) in self._all(query, record.id, record.last_row)]

    def count_rejected(self, record: Record) -> int:
        query = f"SELECT count(*) FROM corrections WHERE rejected AND id IN ({_IN_FORCE})"
        return int(self._all(query, record.id, record.last_row, True, MOST_CORRECTIONS)[0][0])

    def rows(self, record: Record, reader: str, with_rejected: bool) -> list[Row]:
        """Those in force, oldest first, with any outputs that were kept for this `reader`."""
        query = (
            "SELECT id, tokens, label, CASE read_by WHEN ? THEN outputs END, rejected FROM corrections "
            f"WHERE id IN ({_IN_FORCE}) ORDER BY id"
        )
        rows = self._all(query, reader, record.id, record.last_row, with_rejected, MOST_CORRECTIONS)
        return [
            Row(row, np.frombuffer(tokens, "<i4").astype(np.int32), json.loads(label), outputs, bool(rejected))
            for row, tokens, label, outputs, rejected in rows
        ]

    def keep_outputs(self, record: Record, reader: str, outputs: Mapping[int, bytes]) -> None:
        with self._changing(record.name):
            self._database.executemany(
                "UPDATE corrections SET read_by = ?, outputs = ? WHERE id = ?",
                [(reader, values, row) for row, values in outputs.items()],
            )

    @contextmanager
    def new_version(
        self, fitted: Record, head: SavedHead, base_digest: str, used: Sequence[Row], unused: int
    ) -> Iterator[Path]:
        """Gives the version's file, which is in service once the block ends. `fitted` is as the refit found it."""
        with self._changing(fitted.name):
            self._drop_set_aside(self.records[fitted.name])
            [(number,)] = self._all("SELECT highest_version + 1 FROM heads WHERE id = ?", fitted.id)
            query = "UPDATE heads SET highest_version = ?, version = ?, base_digest = ?, rejection = NULL WHERE id = ?"
            self._all(query, number, number, base_digest, fitted.id)
            query = "INSERT INTO versions (head, number, last_row, corrections, left_out) VALUES (?, ?, ?, ?, ?)"
            self._all(query, fitted.id, number, fitted.last_row, len(used), unused)
            accepted = [(row.id,) for row in used if row.rejected]
            self._database.executemany("UPDATE corrections SET rejected = 0 WHERE id = ?", accepted)
            self._prune(fitted)
            self._write(self.file(fitted.id, number), head)
            yield self.file(fitted.id, number)

    def reject(self, fitted: Record, base_digest: str, reason: str) -> None:
        """The rows that were pending when the refit began stay stored, and wait for later feedback to bear them out."""
        with self._changing(fitted.name):
            query = "SELECT last_row FROM versions WHERE head = ? AND number = ?"
            [(last_learned,)] = self._all(query, fitted.id, fitted.version)
            query = "UPDATE corrections SET rejected = 1 WHERE head = ? AND id > ? AND id <= ?"
            self._all(query, fitted.id, last_learned, fitted.last_row)
            self._all("UPDATE heads SET rejection = ?, base_digest = ? WHERE id = ?", reason, base_digest, fitted.id)
            self._prune(fitted)

    def versions(self, record: Record) -> list[dict[str, Any]]:
        query = "SELECT number, time, corrections, left_out FROM versions WHERE head = ? ORDER BY number"
        keys = ("version", "time", "corrections", "left_out")
        return [dict(zip(keys, row, strict=True)) for row in self._all(query, record.id)]

    def restore(self, record: Record, version: int, base_digest: str) -> None:
        with self._changing(record.name):
            [(last_row,)] = self._all("SELECT last_row FROM versions WHERE head = ? AND number = ?", record.id, version)
            query = "UPDATE heads SET version = ?, last_row = ?, base_digest = ?, rejection = NULL WHERE id = ?"
            self._all(query, version, last_row, base_digest, record.id)

    def delete(self, record: Record) -> None:
        with self._changing(record.name):
            self._all("DELETE FROM heads WHERE id = ?", record.id)

    def _drop_set_aside(self, record: Record) -> None:
        self._all("DELETE FROM corrections WHERE head = ? AND id > ?", record.id, record.last_row)
        self._all("DELETE FROM redefinitions WHERE head = ? AND last_row > ?", record.id, record.last_row)
        self._all("DELETE FROM versions WHERE head = ? AND number > ?", record.id, record.version)

    def _prune(self, fitted: Record) -> None:
        """Each recent day's last version stays too, since a stream of feedback makes ten in as many seconds."""
        query = "SELECT number, substr(time, 1, 10), last_row FROM versions WHERE head = ? AND number ORDER BY number"
        versions = self._all(query, fitted.id)
        daily = list({day: number for number, day, _ in versions}.values())
        kept = {number for number, _, _ in versions[-KEPT_VERSIONS:]} | {*daily[-1 - _KEPT_DAYS :]}
        unneeded = {*self._all("SELECT id FROM corrections WHERE head = ? AND id <= ?", fitted.id, fitted.last_row)}
        places = {fitted.last_row}
        for number, _, last_row in versions:
            if number in kept:
                places.add(last_row)
            else:
                self._all("DELETE FROM versions WHERE head = ? AND number = ?", fitted.id, number)
        for last_row, with_rejected in product(places, (True, False)):
            unneeded -= {*self._all(_IN_FORCE, fitted.id, last_row, with_rejected, MOST_CORRECTIONS)}
        self._database.executemany("DELETE FROM corrections WHERE id = ?", unneeded)

    @contextmanager
    def _changing(self, name: str) -> Iterator[None]:
        """One transaction on one head, after which `records` and the files agree with the database."""
        with _storage(self.folder):
            self._files = self._files_of(name)
            try:
                with self._database:
                    self._database.execute("BEGIN IMMEDIATE")
                    yield
                    found = self._all(f"{_RECORDS} WHERE name = ?", name)
                others = {other: record for other, record in self.records.items() if other != name}
                self.records = others | {own.name: own for own in map(Record._make, found)}
            finally:
                for path in self._files - self._files_of(name):
                    path.unlink(missing_ok=True)

    def _files_of(self, name: str) -> set[Path]:
        query = "SELECT head, number FROM versions JOIN heads ON id = head WHERE name = ?"
        return {self.file(*version) for version in self._all(query, name)}

    def _write(self, path: Path, head: SavedHead) -> None:
        self._files.add(path)
        save_head(path, head)
        # So that the name outlasts a power cut, as its row will. Windows cannot open a folder, and needs no such step.
        with suppress(OSError), ExitStack() as stack:
            stack.callback(os.close, descriptor := os.open(path.parent, os.O_RDONLY))
            os.fsync(descriptor)

    def _all(self, query: str, *values: object) -> list[Any]:
        with _storage(self.folder):
            return self._database.execute(query, values).fetchall()


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


@contextmanager
def _storage(folder: Path) -> Iterator[None]:
    try:
        yield
    except (sqlite3.OperationalError, OSError) as error:
        full = getattr(error, "sqlite_errorcode", None) == sqlite3.SQLITE_FULL or "No space left" in str(error)
        if full or getattr(error, "errno", None) == errno.EDQUOT:
            raise StorageError(f"cannot write to {folder} (the disk is full): free some space") from None
        reason = getattr(error, "strerror", None) or error
        raise StorageError(f"cannot use {folder} ({reason}): check its space and permissions") from None
    except sqlite3.DatabaseError:
        raise StorageError(f"{folder / DATABASE} is damaged: restore it from a copy, or name a new folder") from None
