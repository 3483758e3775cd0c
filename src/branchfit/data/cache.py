"""The cache folder. An entry is keyed by content, built once under a lock, and appears whole."""

import json
from collections.abc import Callable
from pathlib import Path

from filelock import FileLock
from platformdirs import user_cache_path

from branchfit.files import atomic

_SIZES = "sizes.json"


def cache_folder(setting: str | None) -> Path:
    return Path(setting).expanduser() if setting else user_cache_path("branchfit", appauthor=False)


def cached_entry(folder: Path, build: Callable[[Path], None]) -> Path:
    """Return `folder`, after `build` has filled it if it is missing or damaged."""
    if not _is_whole(folder):
        folder.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(folder.with_suffix(".lock")):
            if not _is_whole(folder):
                with atomic(folder) as scratch:
                    scratch.mkdir()
                    build(scratch)
                    sizes = {file.name: file.stat().st_size for file in scratch.iterdir()}
                    (scratch / _SIZES).write_text(json.dumps(sizes))
    return folder


def _is_whole(folder: Path) -> bool:
    try:
        sizes = json.loads((folder / _SIZES).read_text())
        return all((folder / name).stat().st_size == size for name, size in sizes.items())
    except (FileNotFoundError, ValueError):
        return False
