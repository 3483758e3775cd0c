"""Writes that land whole or not at all, and hashes of content."""

import hashlib
import json
import os
import platform
import re
import shutil
import stat
import time
import uuid
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from functools import lru_cache
from pathlib import Path

PARTIAL, REPLACED = ".partial", ".replaced"
_PARTIAL_NAME = re.compile(r"\.[0-9a-f]{12}\.partial")
# What a write in progress holds, beside its lock.
_NEW = "new"
# A write whose lock cannot be tried counts as killed after this long without a change.
_ABANDONED_SECONDS = 24 * 3600
# What file managers leave in any folder that they show.
_FILE_MANAGERS_NAME = re.compile(r"\.DS_Store|\._.*|\.localized|Icon\r|(eh)?thumbs\.db|desktop\.ini|\.directory", re.I)


@contextmanager
def atomic(target: Path) -> Iterator[Path]:
    """Yield a scratch path; the file or folder written there becomes `target` on success, with its permissions."""
    target.parent.mkdir(parents=True, exist_ok=True)
    _remove_killed_writes(target.parent.absolute())
    with _write_in_progress(target.parent) as scratch:
        yield scratch
        for file in scratch.rglob("*") if scratch.is_dir() else [scratch]:
            if file.is_file():
                with file.open("rb+") as handle:
                    os.fsync(handle.fileno())
        with suppress(FileNotFoundError):
            _keep_permissions(target.stat(), scratch)
        (_replace_folder if target.is_dir() else os.replace)(scratch, target)


@contextmanager
def _write_in_progress(parent: Path) -> Iterator[Path]:
    """A path in a private folder, whose lock is held for as long as its writer lives."""
    partial = parent / f".{uuid.uuid4().hex[:12]}{PARTIAL}"
    with ExitStack() as stack:
        # Windows would give a private folder's files an access list that stays with them when they are moved.
        partial.mkdir(0o700 if os.name == "posix" else 0o777)
        stack.callback(remove, partial)
        # Some shared disks have no locks.
        with suppress(OSError, NotImplementedError):
            stack.enter_context(_lock(partial))
        yield partial / _NEW


def _lock_file(partial: Path) -> Path:
    """Named after the machine, since a shared disk may not show one machine's locks to another."""
    return partial / f"{digest(platform.node())[:12]}.lock"


def _lock(partial: Path) -> AbstractContextManager[object]:
    from filelock import FileLock

    return FileLock(_lock_file(partial), timeout=0, fallback_to_soft=False)


# Once for each folder, or writing thousands of files would list it thousands of times.
@lru_cache(maxsize=1024)
def _remove_killed_writes(folder: Path) -> None:
    for partial in folder.glob(f".*{PARTIAL}"):
        # A live writer's lock raises one of these too. Housekeeping never fails a write.
        with suppress(OSError, NotImplementedError):
            if _PARTIAL_NAME.fullmatch(partial.name) and _was_killed(partial):
                remove(partial)


def _was_killed(partial: Path) -> bool:
    # A writer takes its lock before it writes, so a lone lock file may be that of one that is just starting.
    if _lock_file(partial).exists() and len(os.listdir(partial)) > 1:
        with _lock(partial):
            return True
    changed = max(path.lstat().st_mtime for path in [partial, *partial.rglob("*")])
    return time.time() - changed > _ABANDONED_SECONDS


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
    # It is removed with the write's folder, so a kill during that leaves nothing that stays.
    os.replace(old, new.with_name("old"))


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


def contents(folder: Path) -> set[str]:
    """The names in a folder, without what a file manager or an unfinished write put there."""
    names = os.listdir(folder)
    return {name for name in names if not _FILE_MANAGERS_NAME.fullmatch(name) and not _PARTIAL_NAME.fullmatch(name)}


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
