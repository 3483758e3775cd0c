"""An exported file, read and checked before ONNX Runtime sees it.

The outer message is read here in protobuf's wire format, because the `onnx` library would add much to the size of an
installation and to the time of a start. The field numbers are those of `onnx.proto`.
"""

import base64
import json
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from branchfit_runtime.errors import BranchFitError

_FORMAT = 1
_GRAPH, _METADATA, _OUTPUT = 7, 14, 12
_RUNTIME, _CHECKSUM = "branchfit.runtime", "branchfit.crc32"
_VARINT, _BYTES = 0, 2


class ExportedFile:
    def __init__(self, path: Path) -> None:
        self.path = path
        if path.is_dir():
            raise BranchFitError(f"{path} is a folder: write its model as one file with `branchfit export`")
        try:
            self.content = path.read_bytes()
        except OSError as error:
            raise BranchFitError(f"cannot read {path} ({error.strerror}): check the path and its permissions") from None
        try:
            self._metadata, last_entry = _metadata(memoryview(self.content))
        except (ValueError, IndexError):
            raise self.damaged("is truncated, or is no ONNX file") from None
        if "branchfit" not in self._metadata:
            raise BranchFitError(f"{path} has no BranchFiT metadata: give a file that `branchfit export` wrote")
        # Release 0.1 wrote none of these.
        if self._metadata.keys() & {_RUNTIME, _CHECKSUM, "head.onnx"}:
            found = b"%08x" % zlib.crc32(memoryview(self.content)[:last_entry])
            if self._metadata.get(_CHECKSUM) != found:
                raise self.damaged("is damaged or was edited, as it does not match its checksum")

    def damaged(self, how: str) -> BranchFitError:
        return BranchFitError(f"{self.path} {how}: copy it again, or export the model again")

    def description(self) -> dict[str, Any]:
        """The task, the fields and the tokenizer's kind. All but the first release add the window and the note."""
        added = json.loads(self._metadata.get(_RUNTIME, b"{}"))
        if added.get("format", _FORMAT) > _FORMAT:
            raise BranchFitError(f"{self.path} comes from a later BranchFiT: upgrade branchfit-runtime")
        return {**json.loads(self._metadata["branchfit"]), **added}

    def attached(self, name: str) -> bytes:
        return base64.b64decode(self._metadata[name])

    def add_output(self, name: str) -> None:
        """Make an inner value of the graph one more output. Protobuf reads two messages in a row as one."""
        added = name.encode()
        for number in (1, _OUTPUT, _GRAPH):
            added = bytes([number << 3 | _BYTES, len(added)]) + added
        self.content += added


def _metadata(model: memoryview) -> tuple[dict[str, bytes], int]:
    """The entries, and where the model's last field starts."""
    entries, start = {}, 0
    for start, number, value in _fields(model):  # noqa: B007
        if number == _METADATA:
            entry = {own: bytes(text) for _, own, text in _fields(value)}
            entries[entry.get(1, b"").decode()] = entry.get(2, b"")
    return entries, start


def _fields(message: memoryview) -> Iterator[tuple[int, int, memoryview]]:
    """Each one's start, number and bytes. A model has only numbers, which are passed over, and strings of bytes."""
    at = 0
    while (start := at) < len(message):
        tag, at = _varint(message, at)
        size, at = _varint(message, at)
        if tag & 7 == _BYTES and at + size <= len(message):
            yield start, tag >> 3, message[at : (at := at + size)]
        elif tag & 7 != _VARINT or not tag:
            raise ValueError


def _varint(message: memoryview, at: int) -> tuple[int, int]:
    value = 0
    for index in range(10):
        value |= (message[at + index] & 127) << 7 * index
        if message[at + index] < 128:
            return value, at + index + 1
    raise ValueError
