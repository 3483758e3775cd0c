"""A file, folder or glob as a source of records."""

import glob
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from functools import cached_property
from pathlib import Path

from branchfit.console import log
from branchfit.data.readers.formats import (
    READERS,
    STANDARD_INPUT,
    ReadOptions,
    extension,
    is_table,
    read_file,
    text_lines,
)
from branchfit.data.readers.records import Record
from branchfit.errors import BranchFitError
from branchfit.files import digest, file_digest
from branchfit.tasks.cell import Cell

_SYSTEM_FILES = {"__MACOSX", "Thumbs.db", "desktop.ini"}


class Files:
    def __init__(self, location: str, options: ReadOptions | None = None) -> None:
        self.name = location
        self._options = options or ReadOptions()
        self._files = _find(location)

    @cached_property
    def fingerprint(self) -> str:
        contents = [(label, extension(path), file_digest(path)) for path, label in self._files]
        return digest(contents, asdict(self._options))

    def includes(self, path: Path) -> bool:
        return path.exists() and any(own.exists() and own.samefile(path) for own, _ in self._files)

    def records(self, wanted: Sequence[str]) -> Iterator[Record]:
        for path, label in self._files:
            if label is None:
                yield from read_file(path, wanted, self._options)
            else:
                text = "".join(text_lines(path, self._options)).removesuffix("\n")
                cells: dict[str, Cell] = {"file": str(path), wanted[0]: text, "label": label}
                yield Record(str(path), cells | dict.fromkeys(wanted[1:2], label))


def _find(location: str) -> list[tuple[Path, str | None]]:
    """Each file, with its class if it is one document in a folder per class."""
    path = Path(location).expanduser()
    if path.is_dir() and location:
        return _walk(path)
    # A real name wins over a pattern: "q[1].csv" is a file.
    if path == STANDARD_INPUT or (path.exists() and location):
        return [(path, None)]
    matches = [Path(match) for match in sorted(glob.glob(str(path), recursive=True))]
    files: list[tuple[Path, str | None]] = [(match, None) for match in matches if match.is_file()]
    if not files:
        raise BranchFitError(f"no file is at {location!r}: check the path, which starts from {Path.cwd()}")
    return files


def _walk(folder: Path) -> list[tuple[Path, str | None]]:
    # Unlike Path.rglob, this follows links to folders.
    found = sorted(folder / name for name in glob.glob("**", root_dir=folder, recursive=True))
    relative = [path.relative_to(folder) for path in found if path.is_file()]
    visible = [
        path for path in relative if not any(p.startswith((".", "~$")) or p in _SYSTEM_FILES for p in path.parts)
    ]
    known = [path for path in visible if extension(path) in READERS]
    # Mail and news archives name their documents by number, with or without an extension.
    documents = [path for path in visible if len(path.parts) > 1 and not is_table(path)]
    tables = [path for path in known if is_table(path)]
    files: list[tuple[Path, str | None]]
    if len(documents) > len(tables):
        files = [(folder / path, path.parts[0]) for path in documents]
    else:
        files = [(folder / path, None) for path in tables or known]
    if not files:
        raise BranchFitError(f"the folder {folder} holds no text files or tables: check the path")
    if left_out := sorted({folder / path for path in visible} - {path for path, _ in files}):
        log.warning(f"{len(left_out)} of the files in {folder} are unlike the rest and not read, such as {left_out[0]}")
    return files
