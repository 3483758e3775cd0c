"""Limits that refuse an enormous row before it is in memory, since a small compressed file can hold one."""

import re
import zipfile
import zlib
from collections.abc import Iterable
from pathlib import Path
from typing import IO

from branchfit.errors import BranchFitError
from branchfit.runtime.texts import MAX_TEXT_CHARACTERS

AnyPath = Path | zipfile.Path

# As written in the file. The longest text fits, also with each of its characters escaped as JSON may.
MAX_ROW_BYTES = 64_000_000
LINES_ABOVE_HEADER = 20
# A binary format is unpacked by its library, in large parts. Prose packs about fourfold.
_MOST_EXPANSION = 100
_BLOCK_BYTES = 1 << 20
# In an Arrow file, a compressed buffer is its unpacked size in 8 bytes, and then a Zstandard or an LZ4 frame.
_ARROW_FRAME = re.compile(rb"\0\0\0(?:\x28\xb5\x2f\xfd|\x04\x22\x4d\x18)")


def size_in_bytes(text: str) -> int:
    return len(text) if text.isascii() else len(text.encode("utf-8", "replace"))


def row_too_long(place: str) -> BranchFitError:
    return BranchFitError(
        f"{place} is over the limit of {MAX_ROW_BYTES // 10**6} MB for a row, "
        f"or {MAX_TEXT_CHARACTERS:,} characters for a text: split it"
    )


def refuse_if_inflated(path: AnyPath, unpacked: int, packed: int) -> None:
    """The sizes are in bytes, of a part of the file that would be unpacked at once."""
    if unpacked > max(MAX_ROW_BYTES, _MOST_EXPANSION * packed):
        raise BranchFitError(
            f"{path} unpacks to over {_MOST_EXPANSION} times its size, so it may hold a text that is far over the "
            f"limit of {MAX_TEXT_CHARACTERS:,} characters: split that, or give the rows as CSV or JSON lines"
        )


def open_binary(path: AnyPath) -> IO[bytes]:
    """For a format that is not read line by line."""
    if isinstance(path, zipfile.Path):
        check_zip_entries(path, [path.root.getinfo(path.at)])
    return path.open("rb")


def check_zip_entries(path: AnyPath, entries: Iterable[zipfile.ZipInfo]) -> None:
    for entry in entries:
        refuse_if_inflated(path, entry.file_size, entry.compress_size)


def check_zlib_stream(path: AnyPath, packed: bytes) -> None:
    """It does not state its size, so it is unpacked, counted and dropped block by block."""
    inflater = zlib.decompressobj()
    unpacked = 0
    # Deflate expands a thousandfold at most.
    step = _BLOCK_BYTES // 1000
    for start in range(0, len(packed), step):
        unpacked += len(inflater.decompress(packed[start : start + step]))
        refuse_if_inflated(path, unpacked, len(packed))


def check_arrow_buffers(path: AnyPath, stream: IO[bytes]) -> None:
    """The library does not tell their sizes before it unpacks them. A large file is not searched."""
    size = path.root.getinfo(path.at).file_size if isinstance(path, zipfile.Path) else path.stat().st_size
    if size > MAX_ROW_BYTES or not path.is_file():
        return
    packed = stream.read()
    stream.seek(0)
    for frame in _ARROW_FRAME.finditer(packed):
        # The match begins with the three highest bytes of the buffer's size.
        lowest_bytes = packed[frame.start() - 5 : frame.start()]
        refuse_if_inflated(path, int.from_bytes(lowest_bytes, "little"), size)
