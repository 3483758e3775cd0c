"""A file, folder, zip or glob as a source of records."""

import copy
import glob
import os
import stat
import sys
import zipfile
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Self

from branchfit.data.readers.annotators import one_row_a_text
from branchfit.data.readers.folders import Member, folder_members, zip_members
from branchfit.data.readers.formats import extension, read_file, stored_class_names
from branchfit.data.readers.limits import MAX_ROW_BYTES, row_too_long, size_in_bytes
from branchfit.data.readers.lines import STANDARD_INPUT, take_bytes, text_pieces
from branchfit.data.readers.records import ReadOptions, Record, Wanted
from branchfit.data.readers.signatures import document_format
from branchfit.errors import BranchFitError
from branchfit.files import digest, file_digest
from branchfit.tasks.cell import Value


class Files:
    def __init__(self, location: str, options: ReadOptions | None = None, steady: bool = False) -> None:
        """`steady` refuses a file that changes from now on, since its fingerprint would name other content."""
        self.name = location
        self._options = options or ReadOptions()
        self._members = _find(location)
        self._stamps = (
            {own.on_disk: _stamp(own.on_disk) for own in self._members} if steady and self.can_be_read_again else {}
        )

    def split(self, name: str) -> Self | None:
        """The files in the folder of that split, if the source has one."""
        if not (members := [own for own in self._members if own.split == name]):
            return None
        part = copy.copy(self)
        part.name, part._members = f"{self.name} ({name})", members
        return part

    def narrowed(self, *splits: str) -> Self:
        """The first of these splits that it has. A source with no splits is all of them."""
        if found := next(filter(None, map(self.split, splits)), None):
            return found
        if any(own.split for own in self._members):
            raise BranchFitError(f"{self.name} holds splits, and no {splits[0]} split: name the folder of one")
        return self

    @cached_property
    def fingerprint(self) -> str:
        options, digests = self._options, {path: file_digest(path) for path in {own.on_disk for own in self._members}}
        contents = [(own.label, extension(own.path), digests[own.on_disk]) for own in self._members]
        # Each of these is left out where there is none, so that the fingerprints in stored runs still match.
        further = [
            options.columns,
            {own.split for own in self._members} != {None} and [own.split for own in self._members],
            any(stored_class_names(own.path, options) for own in self._members if own.label is None),
        ]
        for path in digests:
            self._check_steady(path)
        reading = {"encoding": options.encoding, "sheet": options.sheet, "format": options.format}
        return digest(contents, reading, *filter(None, further))

    @property
    def can_be_read_again(self) -> bool:
        return all(own.on_disk != STANDARD_INPUT and own.on_disk.is_file() for own in self._members)

    def includes(self, status: os.stat_result) -> bool:
        """Whether that is one of its regular files, under any name or as standard input."""
        own = (
            os.fstat(sys.stdin.fileno()) if path == STANDARD_INPUT else path.stat()
            for path in {member.on_disk for member in self._members}
        )
        return stat.S_ISREG(status.st_mode) and any(os.path.samestat(status, other) for other in own)

    def records(self, text: Sequence[str], others: Sequence[str] = ()) -> Iterator[Record]:
        wanted = Wanted(text, others)
        records = self._records(wanted)
        if self._members[0].label is not None:
            return records
        return one_row_a_text(records, wanted, self.name, partial(self._first_of_next_file, wanted))

    def _first_of_next_file(self, wanted: Wanted) -> Record | None:
        return next((record for record in self._records(wanted, first_file=1) if record.cells), None)

    def _records(self, wanted: Wanted, first_file: int = 0) -> Iterator[Record]:
        for number, member in enumerate(self._members[first_file:], first_file):
            self._check_steady(member.on_disk)
            try:
                for record in self._read(member, wanted):
                    yield record._replace(file=number) if number else record
            except (zipfile.BadZipFile, NotImplementedError) as error:
                raise BranchFitError(f"{member.path} cannot be read ({error}): unpack it, or copy it again") from None
            self._check_steady(member.on_disk)

    def _read(self, member: Member, wanted: Wanted) -> Iterator[Record]:
        options = replace(self._options, format=member.format) if member.format else self._options
        if member.label is None:
            yield from read_file(member.path, wanted, options)
            return
        labels: dict[str, Value] = dict.fromkeys(["label", *wanted.others[:1]], member.label)
        kind = options.format or document_format(member.path, extension(member.path), options)
        if kind in ("eml", "mbox"):
            records = read_file(member.path, wanted, replace(options, format=kind))
        else:
            records = iter([self._document(member, wanted.text, is_html=kind == "html")])
        for record in records:
            yield record._replace(cells=record.cells | labels | record.cells)

    def _document(self, member: Member, text: Sequence[str], is_html: bool) -> Record:
        if text[1:]:
            raise BranchFitError(
                f"each file in {self.name} is one text, with no column {text[1]!r}: give a table, or one text column"
            )
        pieces = take_bytes(text_pieces(member.path, self._options), MAX_ROW_BYTES)
        if sum(map(size_in_bytes, pieces)) > MAX_ROW_BYTES:
            raise row_too_long(str(member.path))
        content = "".join(pieces).removesuffix("\n")
        if is_html:
            from branchfit.data.readers.mail import text_of_html

            content = text_of_html(content)
        return Record(str(member.path), {"file": str(member.path), text[0]: content})

    def _check_steady(self, path: Path) -> None:
        if self._stamps and _stamp(path) != self._stamps[path]:
            raise BranchFitError(f"{path} changed while the run was reading it: run again once it is complete")


def _stamp(path: Path) -> tuple[int, int, int]:
    status = path.stat()
    return status.st_ino, status.st_size, status.st_mtime_ns


def _find(location: str) -> list[Member]:
    path = Path(location).expanduser()
    if path.is_dir() and location:
        return folder_members(path)
    # A real name wins over a pattern: "q[1].csv" is a file.
    if path == STANDARD_INPUT or (path.exists() and location):
        files = [path]
    else:
        files = [Path(match) for match in sorted(glob.glob(str(path), recursive=True)) if os.path.isfile(match)]
    if not files:
        raise BranchFitError(f"no file is at {location!r}: check the path, which starts from {Path.cwd()}")
    return [own for file in files for own in (zip_members(file) if extension(file) == "zip" else [Member(file, file)])]
