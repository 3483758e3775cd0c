"""The cache folder. An entry is keyed by content, built once under a lock, and appears whole."""

import json
import re
from collections.abc import Callable
from pathlib import Path

from filelock import FileLock
from platformdirs import user_cache_path

from branchfit.files import atomic

_SIZES = "sizes.json"
_PARTS = ("tokenizers", "tokens", "states", "lessons", "encoders")
_ENTRY = re.compile(r"[0-9a-f]{32}(\.lock)?|\.[0-9a-f]{12}\.partial")


def cache_folder(setting: str | None) -> Path:
    return Path(setting).expanduser() if setting else user_cache_path("branchfit", appauthor=False)


def entries(root: Path) -> dict[str, list[Path]]:
    """By part. Only names that the cache gives count, since `cache=` may name a folder that holds other files too."""
    return {part: [path for path in (root / part).glob("*") if _ENTRY.fullmatch(path.name)] for part in _PARTS}


def size(entry: Path) -> int:
    return sum(file.stat().st_size for file in [entry, *entry.rglob("*")] if file.is_file())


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
