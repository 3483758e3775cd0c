"""The cache folder. An entry is keyed by content, built once under a lock, appears whole, and is checked before use.

An entry's time of modification is that of its last use. Each live run holds a lock in a folder as old as itself, and
nothing that was used since the oldest of them began is ever removed.
"""

import errno
import json
import os
import re
import uuid
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from platformdirs import user_cache_path

from branchfit.errors import BranchFitError
from branchfit.files import PARTIAL, REPLACED, atomic, contents, file_digest, remove
from branchfit.locks import locked

DEFAULT_LIMIT_GB = 20
_CHECKSUMS, _RUNS = "checksums.json", ".runs"
_PARTS = ("tokenizers", "tokens", "states", "lessons", "encoders", "graphs")
_ENTRY = re.compile(r"[0-9a-f]{32}(\.lock|\.[0-9a-f]{12}\.replaced)?|\.[0-9a-f]{12}\.partial")


def cache_folder(setting: str | None) -> Path:
    return Path(setting).expanduser() if setting else user_cache_path("branchfit", appauthor=False)


def usual_cache_folder() -> Path:
    """For work that has no settings."""
    return cache_folder(os.environ.get("BRANCHFIT_CACHE"))


def entries(root: Path) -> dict[str, list[Path]]:
    """By part. Only names that the cache gives count, since `cache=` may name a folder that holds other files too."""
    return {part: [path for path in (root / part).glob("*") if _ENTRY.fullmatch(path.name)] for part in _PARTS}


def size(entry: Path) -> int:
    return sum(file.stat().st_size for file in [entry, *entry.rglob("*")] if file.is_file())


def cached_entry(folder: Path, build: Callable[[Path], None], timeout: float = -1) -> Path:
    """Return `folder`, after `build` has filled it if it is missing or damaged. `timeout` is as for `locked`."""
    note_use(folder)
    if not is_whole(folder):
        make_writable_folder(folder.parent, "cache")
        with locked(folder.with_suffix(".lock"), timeout):
            if not is_whole(folder):
                with atomic(folder) as scratch:
                    scratch.mkdir()
                    build(scratch)
                    (scratch / _CHECKSUMS).write_text(json.dumps(_checksums(scratch)))
    return folder


def make_writable_folder(folder: Path, key: str) -> None:
    """`key` is the setting that chose it."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        if not os.access(folder, os.W_OK):
            raise OSError(errno.EACCES, os.strerror(errno.EACCES))
    except OSError as error:
        raise BranchFitError(
            f"cannot write to {folder} ({error.strerror}): set {key}= to a folder that you can write to"
        ) from None


def note_use(entry: Path) -> None:
    # A cache that was filled beforehand may be read-only.
    with suppress(OSError):
        os.utime(entry)


@contextmanager
def using(root: Path, limit_gb: float) -> Iterator[None]:
    """Keep what is used in here from other runs' trimming, and trim the cache afterwards."""
    mark = root / _RUNS / uuid.uuid4().hex
    with ExitStack() as stack:
        with suppress(OSError, NotImplementedError):
            mark.mkdir(parents=True)
            stack.callback(_forget, mark)
            stack.enter_context(locked(mark / "lock"))
            _trim(root, float("inf"))
            stack.callback(_trim, root, limit_gb * 1e9)
        yield


def _forget(mark: Path) -> None:
    with suppress(OSError):
        remove(mark)


def _trim(root: Path, limit: float) -> None:
    """Remove what killed runs left, and then what was used longest ago. Housekeeping never fails a run."""
    with suppress(OSError, ValueError):
        since, parts = min(_starts_of_live_runs(root)), entries(root)
        # An encoder's states grow with every new text, so they go shard by shard.
        shards = [shard for folder in parts.pop("states") for shard in folder.glob("*")]
        found = [*shards, *(entry for own in parts.values() for entry in own if entry.suffix != ".lock")]
        sizes = {entry: size(entry) for entry in found}
        excess = sum(sizes.values()) - limit
        for entry in sorted(found, key=lambda entry: (not _is_left_over(entry), entry.stat().st_mtime_ns)):
            if (excess > 0 or _is_left_over(entry)) and entry.stat().st_mtime_ns < since:
                remove(entry)
                excess -= sizes[entry]


def _is_left_over(entry: Path) -> bool:
    return entry.suffix in (PARTIAL, REPLACED)


def _starts_of_live_runs(root: Path) -> Iterator[int]:
    for mark in (root / _RUNS).iterdir():
        with suppress(FileNotFoundError):
            started = mark.stat().st_mtime_ns
            try:
                # One with no lock yet is just starting.
                if any(mark.iterdir()):
                    with locked(mark / "lock", timeout=0):
                        pass
                    _forget(mark)
            except TimeoutError:
                yield started


def _checksums(folder: Path) -> dict[str, str]:
    return {name: file_digest(folder / name) for name in sorted(contents(folder) - {_CHECKSUMS})}


def is_whole(folder: Path) -> bool:
    try:
        return bool(json.loads((folder / _CHECKSUMS).read_bytes()) == _checksums(folder))
    except (OSError, ValueError):
        return False
