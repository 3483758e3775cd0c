"""The heads that learn: what each starts from, and which version of it answers."""

import hashlib
import threading
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

from branchfit.console import log
from branchfit.errors import BranchFitError
from branchfit.files import digest
from branchfit.inference.model import Model
from branchfit.inference.updating import MOST_CORRECTIONS
from branchfit.nn.adapter import Adapter
from branchfit.serving.engine.heads import HeadFolder, Heads, reason_refused
from branchfit.serving.learning.store import Correction, FeedbackStore, Origin, Record, Row
from branchfit.serving.tokens import Rights
from branchfit.store.head import SavedHead


class NotFoundError(BranchFitError):
    pass


class ConflictError(BranchFitError):
    pass


class TokenNeededError(BranchFitError):
    pass


class Refit(NamedTuple):
    """All that one refit needs, as it stood at one moment."""

    record: Record
    base: SavedHead
    base_digest: str
    reader: str
    """Names what gives the rows' outputs: the base, in one precision."""
    rows: list[Row]
    unrejected: list[Row]
    """Those in force if the rejected rows are passed over, where a text has its latest label that was not rejected."""
    redefine: list[str]
    restores: int


class _Serving(NamedTuple):
    base: str
    follows: bool
    """Whether it has no weights of its own yet, so that the base's file answers."""
    head: SavedHead | None


class LearnedHeads:
    """Any thread may use it. `heads` takes no lock, so that no prediction waits for the disk."""

    def __init__(self, model: Model, folder: HeadFolder, store: FeedbackStore, most: int, most_a_user: int) -> None:
        self._model, self._folder, self.store = model, folder, store
        self._most_heads, self._most_heads_a_user = most, most_a_user
        self._lock = threading.RLock()
        self._adapters: WeakValueDictionary[str, Adapter] = WeakValueDictionary()
        self._digests: dict[str, tuple[SavedHead, str]] = {}
        self._restores: Counter[int] = Counter()
        self.failures: dict[int, str] = {}
        """Why a head's last refit failed, by its id."""
        self._serving: Mapping[str, _Serving] = {name: self._resumed(own) for name, own in store.records.items()}
        self._merged: tuple[object, object, Heads] = (None, None, folder.heads)

    @property
    def records(self) -> Mapping[str, Record]:
        """Replaced at each change."""
        return self.store.records

    @property
    def heads(self) -> Heads:
        """The model's own, with the learned ones laid over them."""
        files, serving, merged = self._folder.heads, self._serving, self._merged
        if merged[0] is not files or merged[1] is not serving:
            merged = self._merged = (files, serving, _laid_over(files, serving))
        return merged[2]

    def start(self, name: str, base: str | None, teacher: Rights) -> SavedHead:
        """The head whose task, labels and fields this feedback must fit."""
        with self._lock:
            record = self.records.get(name)
            if not teacher.has_token and self._is_shared(name):
                raise TokenNeededError(
                    f"others may rely on the head {name!r}, so teaching it takes a token: "
                    f'start a head of your own from it with "base"'
                )
            current = record.base if record else name if name in self._folder.heads.loaded else None
            if current and base not in (None, current):
                raise ConflictError(f'the head {name!r} exists, and not from {base!r}: leave "base" out, or delete it')
            if record:
                return self._base(record)
            if (found := self.heads.loaded.get(base or name)) is None:
                fix = "see GET /heads" if base else 'see GET /heads, or start it from another with "base"'
                raise NotFoundError(f"no head {base or name!r} is loaded: {fix}")
            if len(self.records) >= self._most_heads:
                raise ConflictError(f"{self._most_heads:,} heads have feedback, which is the limit: delete some")
            self._refuse_one_head_too_many(teacher)
            return found

    def teach(
        self, name: str, base: str | None, teacher: Rights, corrections: Sequence[Correction], redefine: Collection[str]
    ) -> dict[str, Any]:
        with self._lock:
            start = self.start(name, base, teacher)
            record = self.records.get(name)
            base = base or name
            if record and record.pending >= MOST_CORRECTIONS:
                raise ConflictError(
                    f"{record.pending:,} corrections of {name!r} are not learned yet: wait, and see GET /feedback"
                )
            # A base that has learned is copied, so that one user's later feedback moves no other's head.
            copy = start if base in self._serving and start is not self._folder.heads.loaded.get(base) else None
            self.store.add(name, corrections, redefine, Origin(base, _form(start), copy, teacher.has_token))
            if not record:
                self._serve(name, _Serving(base, copy is None, copy))
            return self.status(name)

    def status(self, name: str) -> dict[str, Any]:
        with self._lock:
            record = self._record(name)
            versions = self.store.versions(record)
            for own in versions:
                has_file = own["version"] or record.has_copy
                path = self.store.file(record.id, own["version"]).relative_to(self.store.folder)
                own["file"] = path.as_posix() if has_file else None
            return {
                "head": name,
                "base": record.base,
                "version": record.version,
                "pending": record.pending,
                "rejected": self.store.count_rejected(record),
                "redefined": self.store.redefined(record),
                # While new feedback is pending, an earlier rejection says nothing of how its refit will end.
                "error": self.failures.get(record.id) or (None if record.pending else record.rejection),
                "versions": versions,
            }

    def restore(self, name: str, version: int) -> dict[str, Any]:
        with self._lock:
            record = self._record(name)
            if version not in (kept := [own["version"] for own in self.store.versions(record)]):
                raise NotFoundError(f"{name!r} has no version {version}: choose from {', '.join(map(str, kept))}")
            serving = self._at(record._replace(version=version))
            self.store.restore(record, version, self.base_digest(record) or "")
            self._restores[record.id] += 1
            self.failures.pop(record.id, None)
            self._serve(name, serving)
            return self.status(name)

    def delete(self, name: str) -> None:
        with self._lock:
            self.store.delete(record := self._record(name))
            self.failures.pop(record.id, None)
            self._serving = {other: own for other, own in self._serving.items() if other != name}

    def due(self) -> list[Record]:
        """Those with new feedback, a new base, or a version that could not be loaded."""
        with self._lock:
            due = [record for record in self.records.values() if self._is_due(record)]
            # A failure also ends when its cause is undone, as when the base's old file is put back.
            troubled = {record.id for record in due}
            self.failures = {head: cause for head, cause in self.failures.items() if head in troubled}
            return due

    def base_digest(self, record: Record) -> str | None:
        """None while the base is not loaded."""
        if record.has_copy:
            return "copy"
        with self._lock:
            base = self._folder.heads.loaded.get(record.base)
            return self._digest(record.base, base) if base else None

    def begin_refit(self, due: Record) -> Refit | None:
        with self._lock:
            if not (record := self._still(due)):
                return None
            base = self._base(record)
            base_digest = "copy" if record.has_copy else self._digest(record.base, base)
            reader = f"{base_digest} {self._model.compute.precision}"
            rows = self.store.rows(record, reader, with_rejected=True)
            has_rejected = any(row.rejected for row in rows)
            unrejected = self.store.rows(record, reader, with_rejected=False) if has_rejected else rows
            redefine = self.store.redefined(record)
            return Refit(record, base, base_digest, reader, rows, unrejected, redefine, self._restores[record.id])

    def keep_outputs(self, refit: Refit, outputs: Mapping[int, bytes]) -> None:
        with self._lock:
            if self._still(refit.record):
                self.store.keep_outputs(refit.record, refit.reader, outputs)

    def end_refit(self, refit: Refit, head: SavedHead, used: Sequence[Row]) -> bool:
        """Says whether the head is now in service."""
        with self._lock:
            if self._is_overtaken(refit):
                return False
            record = refit.record
            unused = len({row.id for row in refit.rows} - {row.id for row in used})
            with self.store.new_version(record, head, refit.base_digest, used, unused) as path:
                # Read back, so that it answers now as it will after a restart, and a file that cannot is never kept.
                saved = self._load(path, record)
            self.failures.pop(record.id, None)
            self._serve(record.name, _Serving(record.base, False, saved))
            return True

    def reject(self, refit: Refit, reason: str) -> bool:
        """Says whether it was recorded. The head is then not refitted until it gets feedback or a new base."""
        with self._lock:
            if self._is_overtaken(refit):
                return False
            self.store.reject(refit.record, refit.base_digest, reason)
            self.failures.pop(refit.record.id, None)
            log.warning(f"the head {refit.record.name!r} stays as it was, since its refit was rejected: {reason}")
            return True

    def fail(self, record: Record, error: Exception) -> None:
        told = self.without_paths(error) if isinstance(error, BranchFitError) else "the refit failed: see the log"
        with self._lock:
            if self._still(record):
                if self.failures.get(record.id) != told:
                    cause = error if isinstance(error, BranchFitError) else repr(error)
                    log.error(f"the head {record.name!r} stays as it was, since its refit failed: {cause}")
                self.failures[record.id] = told

    def without_paths(self, error: BranchFitError) -> str:
        """For clients."""
        return str(error).replace(f" {self.store.folder} ", " the learn folder ").replace(f"{self.store.folder}/", "")

    def _is_due(self, record: Record) -> bool:
        _, follows, own = self._serving[record.name]
        if record.pending or not (follows or own or record.rejection):
            return True
        return record.version > 0 and self.base_digest(record) not in (None, record.base_digest)

    def _is_overtaken(self, refit: Refit) -> bool:
        """A restore or a deletion while it ran wins."""
        return not self._still(refit.record) or refit.restores != self._restores[refit.record.id]

    def _is_shared(self, name: str) -> bool:
        """One of the model's own heads, the default head, or one that a client with a token started."""
        files = self._folder.heads
        if name in files.loaded or name in files.refused or name == files.default:
            return True
        return name in self.records and bool(self.records[name].needs_token)

    def _refuse_one_head_too_many(self, teacher: Rights) -> None:
        """The service's owner, who has a token and is no user, has no limit."""
        most = teacher.max_heads or self._most_heads_a_user
        if teacher.user and sum(map(teacher.owns, self.records)) >= most:
            raise ConflictError(f"this token's limit of {most:,} heads is reached: delete one, or raise max_heads")
        if not teacher.has_token and sum(not record.needs_token for record in self.records.values()) >= most:
            raise TokenNeededError(f"the limit of {most:,} heads without a token is reached: teach one that exists")

    def _record(self, name: str) -> Record:
        if name not in self.records:
            raise NotFoundError(f"no head {name[:300]!r} has had feedback: see GET /heads")
        return self.records[name]

    def _still(self, earlier: Record) -> Record | None:
        record = self.records.get(earlier.name)
        return record if record and record.id == earlier.id else None

    def _base(self, record: Record) -> SavedHead:
        if record.has_copy:
            return self._load(self.store.file(record.id, 0), record)
        if (base := self._folder.heads.loaded.get(record.base)) is None:
            raise ConflictError(f"the base {record.base!r} is not loaded: put its file back, or delete {record.name!r}")
        if _form(base) != record.form:
            raise ConflictError(
                f"the base {record.base!r} now has another task or other fields: "
                f"put its old file back, or delete the feedback of {record.name!r}"
            )
        return base

    def _digest(self, name: str, base: SavedHead) -> str:
        """Of its content, so that a restart or the same file again refits nothing."""
        if name not in self._digests or self._digests[name][0] is not base:
            weights, adapter = hashlib.sha256(), base.readout.selection.adapter
            for tensor in base.readout.state_dict().values():
                weights.update(tensor.cpu().numpy().tobytes())
            if adapter:
                self._adapters[adapter_digest := adapter.digest()] = adapter
                weights.update(adapter_digest.encode())
            described = base.description.model_dump_json(exclude={"int8"})
            self._digests[name] = base, digest(described, weights.hexdigest())[:32]
        return self._digests[name][1]

    def _load(self, path: Path, record: Record) -> SavedHead:
        try:
            head = self._model.load_head(path)
        except Exception as error:  # Whatever one file holds, the others keep serving.
            cause = reason_refused(error, path).partition(":")[0]
            raise ConflictError(f"{cause}: restore another version of {record.name!r}, or delete it") from None
        if adapter := head.readout.selection.adapter:
            # Heads share a batch only if they have the very same adapter, which `_digest` notes for the base.
            self.base_digest(record)
            head.readout.read_through(self._adapters.setdefault(adapter.digest(), adapter))
        return head

    def _at(self, record: Record) -> _Serving:
        if not record.version and not record.has_copy:
            return _Serving(record.base, True, None)
        return _Serving(record.base, False, self._load(self.store.file(record.id, record.version), record))

    def _resumed(self, record: Record) -> _Serving:
        try:
            return self._at(record)
        except ConflictError as error:
            self.failures[record.id] = str(error)
            log.warning(f"the head {record.name!r} cannot be loaded, so it is refitted if it can be: {error}")
            return _Serving(record.base, False, None)

    def _serve(self, name: str, serving: _Serving) -> None:
        self._serving = {**self._serving, name: serving}


def _form(head: SavedHead) -> str:
    return digest(head.description.task.kind, head.description.text)[:32]


def _laid_over(files: Heads, serving: Mapping[str, _Serving]) -> Heads:
    loaded, refused = dict(files.loaded), dict(files.refused)
    for name, (base, follows, own) in serving.items():
        if base == name and name not in files.loaded:
            continue  # Deleting one of the model's files removes that head, as it does without feedback.
        if head := files.loaded.get(base) if follows else own:
            loaded[name] = head
        else:
            loaded.pop(name, None)
            refused[name] = f"its {'base' if follows else 'file'} is missing or damaged, see GET /feedback"
    return Heads(dict(sorted(loaded.items())), refused, files.default)
