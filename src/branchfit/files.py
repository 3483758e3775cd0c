"""Writes that land whole or not at all, and hashes of content."""

import hashlib
import json
import os
import shutil
import stat
import tempfile
import uuid
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

PARTIAL, REPLACED = ".partial", ".replaced"


@contextmanager
def atomic(target: Path) -> Iterator[Path]:
    """Yield a scratch path; the file or folder written there becomes `target` on success, with its permissions."""
    target.parent.mkdir(parents=True, exist_ok=True)
    scratch = target.with_name(f".{uuid.uuid4().hex[:12]}{PARTIAL}")
    try:
        if target.is_file():
            scratch.touch(0o600)
        yield scratch
        for file in scratch.rglob("*") if scratch.is_dir() else [scratch]:
            if file.is_file():
                with file.open("rb+") as handle:
                    os.fsync(handle.fileno())
        with suppress(FileNotFoundError):
            _keep_permissions(target.stat(), scratch)
        (_replace_folder if target.is_dir() else os.replace)(scratch, target)
    finally:
        remove(scratch)


def _keep_permissions(old: os.stat_result, new: Path) -> None:
    # Only root may give a file away, and some disks have no permissions at all.
    for owner in (old.st_uid, -1) if hasattr(os, "chown") else ():
        with suppress(OSError):
            os.chown(new, owner, old.st_gid)
    with suppress(OSError):
        new.chmod(stat.S_IMODE(old.st_mode))


def _replace_folder(new: Path, target: Path) -> None:
    """No rename replaces a full folder. The old one steps aside, where a user would find it after a crash."""
    old = target.with_name(f"{target.name[:100]}.{uuid.uuid4().hex[:12]}{REPLACED}")
    os.replace(target, old)
    try:
        os.replace(new, target)
    except BaseException:
        os.replace(old, target)
        raise
    remove(old)


def write_text(target: Path, text: str) -> None:
    with atomic(target) as scratch:
        scratch.write_text(text, encoding="utf-8", newline="")


def write_json(target: Path, value: object) -> None:
    write_text(target, json.dumps(value, indent=2, ensure_ascii=False) + "\n")


def remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


class TemporaryFolder:
    """It lasts as long as this object."""

    def __init__(self) -> None:
        self.path = Path(tempfile.mkdtemp(prefix="branchfit-"))
        weakref.finalize(self, shutil.rmtree, self.path, ignore_errors=True)


def file_digest(path: Path) -> str:
    with path.open("rb") as handle:
        return hashlib.file_digest(handle, "sha256").hexdigest()


def digest(*values: object) -> str:
    """A stable hash of JSON values."""
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()


def shipped(name: str) -> Path:
    """A top-level folder, such as `conf`: inside the package in a wheel, beside `src` in a checkout."""
    package = Path(__file__).resolve().parent
    installed = package / "_shipped" / name
    return installed if installed.is_dir() else package.parents[1] / name
