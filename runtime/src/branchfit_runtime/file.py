"""An exported file, read and checked before ONNX Runtime sees it.

The outer message is read here in protobuf's wire format, because the `onnx` library would add much to the size of an
installation and to the time of a start. The field numbers are those of `onnx.proto`.
"""

import base64
import json
import zlib
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from .errors import BranchFitError

_FORMAT = 2
# Of a model.
_IR_VERSION = 1
_GRAPH = 7
_OPSET = 8
_METADATA = 14
_TRAINING_INFO = 20
# Of a graph, of its training info, and of a tensor.
_INITIALIZER = 5
_OUTPUT = 12
_ALGORITHM = 2
_NAME = 8
_RUNTIME, _CHECKSUM = "branchfit.runtime", "branchfit.crc32"
_VARINT, _BYTES = 0, 2


class ExportedFile:
    def __init__(self, path: Path, content: bytes | None = None) -> None:
        """`content` is that of a file which is attached to the one at `path`."""
        self.path = path
        if path.is_dir():
            raise BranchFitError(f"{path} is a folder: write its model as one file with `branchfit export`")
        try:
            self.content = content or path.read_bytes()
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
        # ONNX Runtime would keep a copy of it, and never run it.
        self._training_info = b"".join(_values(memoryview(self.content), _TRAINING_INFO))
        if self._training_info:
            self.content = b"".join(
                field for number, field in _whole_fields(memoryview(self.content)) if number != _TRAINING_INFO
            )

    def damaged(self, how: str) -> BranchFitError:
        return BranchFitError(f"{self.path} {how}: copy it again, or export the model again")

    def description(self) -> dict[str, Any]:
        """The task, the fields and the tokenizer's kind. All but the first release add the window and the note."""
        added = json.loads(self._metadata.get(_RUNTIME, b"{}"))
        if added.get("format", 1) > _FORMAT:
            raise BranchFitError(f"{self.path} comes from a later BranchFiT: upgrade branchfit-runtime")
        return {**json.loads(self._metadata["branchfit"]), **added}

    def attached(self, name: str) -> bytes:
        return base64.b64decode(self._metadata[name])

    def attached_level(self, depth: int) -> "ExportedFile":
        """Another level of its taxonomy, with the weights that it borrows from this one."""
        level = ExportedFile(self.path, self.attached(level_file(depth)))
        weights = self._weights()
        parts: list[bytes | memoryview] = []
        for name, lender in level.description().get("borrowed", {}).items():
            # Of two names in one message, protobuf takes the later.
            renaming = _field(_NAME, name.encode())
            parts += [_header(_INITIALIZER, len(weights[lender]) + len(renaming)), weights[lender], renaming]
        level.content = b"".join([level.content, _header(_GRAPH, sum(map(len, parts))), *parts])
        return level

    def add_output(self, name: str) -> None:
        """Make an inner value of the graph one more output. Protobuf reads two messages in a row as one."""
        self.content += _field(_GRAPH, _field(_OUTPUT, _field(1, name.encode())))

    def relevance_model(self, shared: Collection[str]) -> bytes:
        """The graph of the backward pass as a model of its own, with the classifier's weights that are `shared`."""
        model = memoryview(self.content)
        versions = [field for number, field in _whole_fields(model) if number in (_IR_VERSION, _OPSET)]
        parts: list[bytes | memoryview] = [*_values(memoryview(self._training_info), _ALGORITHM)]
        for name, weight in self._weights().items():
            if name in shared:
                parts += [_header(_INITIALIZER, len(weight)), weight]
        return b"".join([*versions, _header(_GRAPH, sum(map(len, parts))), *parts])

    def _weights(self) -> dict[str, memoryview]:
        graph = next(_values(memoryview(self.content), _GRAPH))
        return {bytes(next(_values(weight, _NAME))).decode(): weight for weight in _values(graph, _INITIALIZER)}


def level_file(depth: int) -> str:
    return f"level-{depth}.onnx"


def _metadata(model: memoryview) -> tuple[dict[str, bytes], int]:
    """The entries, and where the model's last field starts."""
    entries, start = {}, 0
    for start, number, value in _fields(model):  # noqa: B007
        if number == _METADATA:
            entry = {own: bytes(text) for _, own, text in _fields(value)}
            entries[entry.get(1, b"").decode()] = entry.get(2, b"")
    return entries, start


def _values(message: memoryview, wanted: int) -> Iterator[memoryview]:
    return (value for _, number, value in _fields(message) if number == wanted)


def _whole_fields(message: memoryview) -> Iterator[tuple[int, memoryview]]:
    """Each one's number, and its bytes from its tag on."""
    at = 0
    while at < len(message):
        start = at
        tag, at = _varint(message, at)
        size, at = _varint(message, at)
        at += size if tag & 7 == _BYTES else 0
        yield tag >> 3, message[start:at]


def _field(number: int, content: bytes) -> bytes:
    return _header(number, len(content)) + content


def _header(number: int, size: int) -> bytes:
    """What stands before a field of so many bytes. Its number must be under 16."""
    header = [number << 3 | _BYTES]
    while size >= 128:
        header.append(size & 127 | 128)
        size >>= 7
    return bytes([*header, size])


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
