"""One of ONNX Runtime's own operators, as a function.

The model of one node is written here in protobuf's wire format, because importing `onnx` to do it
would take half of a cold prediction's time. The field numbers are those of `onnx.proto`.
"""

import os
from collections.abc import Mapping, Sequence
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

_DOMAIN = "com.microsoft"
_ELEMENTS = {torch.float32: 1, torch.int8: 3}

# Apart from their operators, so that a model can be copied and pickled. A forked child has none of a
# session's threads, and would hang as it freed it, so all are closed first and opened again when needed.
_SESSIONS: "WeakKeyDictionary[Operator, Any]" = WeakKeyDictionary()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_SESSIONS.clear)


def runtime() -> Any:
    """ONNX Runtime, which would otherwise report its use to Microsoft."""
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    import onnxruntime

    return onnxruntime


class Operator:
    def __init__(self, name: str, inputs: Mapping[str, Tensor | None], outputs: Sequence[str], **attributes: int):
        """`inputs` are in the operator's order. Those that are None are given at each call, in fp32."""
        self._given = [key for key, constant in inputs.items() if constant is None and _named(key)]
        node = _message(
            *((1, _named(key)) for key in inputs),
            *((2, key) for key in outputs),
            (4, name),
            *((5, _message((1, key), (3, value), (20, 2))) for key, value in attributes.items()),
            (7, _DOMAIN),
        )
        floats = _message((1, _message((1, _ELEMENTS[torch.float32]))))
        graph = _message(
            (1, node),
            (2, name),
            *((5, _tensor(key, constant)) for key, constant in inputs.items() if constant is not None),
            *((11, _message((1, key), (2, floats))) for key in self._given),
            *((12, _message((1, key), (2, floats))) for key in outputs),
        )
        self._model = _message((1, 9), (7, graph), (8, _message((2, 18))), (8, _message((1, _DOMAIN), (2, 1))))

    def _new_session(self) -> Any:
        options = runtime().SessionOptions()
        options.intra_op_num_threads = torch.get_num_threads()
        # Each operator has its own threads and its own arena: idle, they must hold neither cores nor memory.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        options.enable_cpu_mem_arena = False
        return runtime().InferenceSession(self._model, options, providers=["CPUExecutionProvider"])

    def __call__(self, *values: Tensor) -> list[Tensor]:
        feed = {key: value.numpy() for key, value in zip(self._given, values, strict=True)}
        session = _SESSIONS.get(self) or _SESSIONS.setdefault(self, self._new_session())
        return list(map(torch.from_numpy, session.run(None, feed)))


def _named(key: str) -> str:
    """A leading underscore marks an optional input that is left out."""
    return "" if key.startswith("_") else key


def _tensor(name: str, values: Tensor) -> bytes:
    sizes = ((1, size) for size in values.shape)
    return _message(*sizes, (2, _ELEMENTS[values.dtype]), (8, name), (9, values.contiguous().numpy().tobytes()))


def _message(*fields: tuple[int, int | str | bytes]) -> bytes:
    parts = []
    for number, value in fields:
        if isinstance(value, int):
            parts += [_varint(number << 3), _varint(value)]
        else:
            content = value.encode() if isinstance(value, str) else value
            parts += [_varint(number << 3 | 2), _varint(len(content)), content]
    return b"".join(parts)


def _varint(value: int) -> bytes:
    return bytes([value]) if value < 128 else bytes([value & 127 | 128]) + _varint(value >> 7)
