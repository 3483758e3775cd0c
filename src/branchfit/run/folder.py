"""A run's folder: whose it is, whether it is finished, and who may write to it."""

import json
import uuid
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from importlib.metadata import version
from pathlib import Path
from typing import Any

import yaml

from branchfit.console import log
from branchfit.errors import BranchFitError
from branchfit.files import PARTIAL, atomic, digest, file_digest, remove, write_json, write_text
from branchfit.locks import locked
from branchfit.run.identity import identity
from branchfit.run.outcome import Outcome
from branchfit.run.predictions import FILE_NAME as PREDICTIONS
from branchfit.run.predictions import write_predictions
from branchfit.run.resuming import CONFIG, stored_settings
from branchfit.run.stop import Stop
from branchfit.settings.run import Settings
from branchfit.store.tensors import DamagedFileError, with_format, without_format

_RELEASE = version("branchfit")
_RECORD, _STOPPED = "run.json", ".stopped"
# In the order of removal: without its metrics, a half-cleared folder does not pass for finished.
OUTPUTS = ("metrics.json", "model", "checkpoints", "lightning", "report.html", PREDICTIONS, "history.csv", CONFIG)


class RunFolder:
    def __init__(self, settings: Settings, fingerprints: dict[str, str]) -> None:
        self._settings = settings
        self._identity = identity(settings) | fingerprints
        self.name = f"{settings.stage}-{digest(self._identity)[:10]}"
        self.path = Path(settings.out or "runs").expanduser()
        if settings.subfolder or not settings.out:
            self.path /= self.name
        self.model, self.checkpoints = self.path / "model", self.path / "checkpoints"
        self.lightning = self.path / "lightning"
        self.scratch = self.checkpoints / "scratch"
        self.metrics, self.report = self.path / "metrics.json", self.path / "report.html"

    def record(self) -> dict[str, Any]:
        path = self.path / _RECORD
        try:
            return without_format(json.loads(path.read_bytes()), path)
        except FileNotFoundError:
            return {}
        except (json.JSONDecodeError, UnicodeError):
            raise DamagedFileError(path) from None

    def _held_identity(self) -> dict[str, Any]:
        """Of the run that the folder holds. Another release had other settings, so its run's are read again."""
        record = self.record()
        recorded: dict[str, Any] = record.get("identity", {})
        stored = stored_settings(self.path) if recorded and record.get("release") != _RELEASE else None
        return recorded | identity(stored) if stored else recorded

    @property
    def _is_ours(self) -> bool:
        try:
            return self._held_identity() == self._identity
        except DamagedFileError:
            if self._settings.overwrite:
                return False
            raise

    @property
    def finished(self) -> bool:
        """Not with damaged scores, which the run can work out again from its last checkpoint."""
        if not (self._is_ours and self.metrics.is_file() and self.model.is_dir()):
            return False
        return self.record().get("metrics") in (None, file_digest(self.metrics))

    @property
    def can_resume(self) -> bool:
        return self._is_ours and any(self.checkpoints.rglob("step-*"))

    def refuse_if_taken(self, reading: list[Path]) -> None:
        """`reading` holds the folders that the run starts from."""
        if self.path.exists() and not self.path.is_dir():
            raise BranchFitError(f"out={self.path} is a file: name a folder")
        if any(folder.resolve().is_relative_to(self.model.resolve()) for folder in reading):
            raise BranchFitError(f"out={self.path} holds the model that this run starts from: choose another out")
        if self._is_ours or self._settings.overwrite:
            return
        if theirs := self._held_identity():
            keys = sorted(key for key in theirs | self._identity if theirs.get(key) != self._identity.get(key))
            raise BranchFitError(
                f"{self.path} holds a run with other settings or data ({', '.join(keys[:5])}): "
                "choose another out, or replace it with overwrite=true"
            )
        if taken := [name for name in OUTPUTS if (self.path / name).exists()]:
            raise BranchFitError(f"{self.path} already holds {taken[0]}: choose another out, or add overwrite=true")

    @contextmanager
    def claimed(self, has_repeats: Callable[[], bool] = lambda: False) -> Iterator[None]:
        """Lock the folder for this run, and clear another run out of it if that was allowed.

        `has_repeats` tells whether some labelled rows repeat or nearly repeat others.
        """
        self.path.mkdir(parents=True, exist_ok=True)
        with ExitStack() as stack:
            try:
                stack.enter_context(locked(self.path / ".lock", timeout=2))
            except TimeoutError:
                raise BranchFitError(
                    f"another process is training in {self.path}: wait for it, or choose another out"
                ) from None
            self.refuse_if_taken([])
            if not self._is_ours:
                # The old model stays in use until the new one takes its place.
                for name in OUTPUTS:
                    if name != self.model.name:
                        remove(self.path / name)
                record = {"id": uuid.uuid4().hex[:16]}
            else:
                record = self.record()
                # Before release 0.3, which records its number, only equal texts were kept in one fold.
                if "release" not in record and has_repeats():
                    log.warning(f"{self.path} was begun with other folds, so it trains again from its first step")
                    remove(self.checkpoints)
            write_json(self.path / _RECORD, with_format(record | {"release": _RELEASE, "identity": self._identity}))
            for leftover in [*self.path.glob(f".*{PARTIAL}"), *self.checkpoints.glob(".*")]:
                remove(leftover)
            config = self._settings.model_dump(mode="json", exclude={"trial"})
            write_text(self.path / CONFIG, yaml.safe_dump(config, allow_unicode=True, sort_keys=False))
            yield

    def note_stop(self, reason: Stop | None) -> None:
        """Tell the process that started a trial's ranks why they stopped."""
        if reason:
            write_text(self.path / _STOPPED, reason.name)
        else:
            remove(self.path / _STOPPED)

    @property
    def stopped(self) -> Stop | None:
        path = self.path / _STOPPED
        return Stop[path.read_text(encoding="utf-8")] if path.is_file() else None

    def finish(self, outcome: Outcome) -> None:
        write_predictions(self.path, outcome.scored, self._settings.data)
        told = {"encoder": outcome.encoder, "method": outcome.method, "warnings": outcome.warnings}
        with atomic(self.metrics) as scratch:
            write_json(scratch, outcome.metrics)
            write_json(self.path / _RECORD, with_format({**self.record(), **told, "metrics": file_digest(scratch)}))
