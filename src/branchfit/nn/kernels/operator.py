"""One of ONNX Runtime's own operators, by itself.

The model of one node is written here in protobuf's wire format, because importing `onnx` to do it
would take half of a cold prediction's time. The field numbers are those of `onnx.proto`.
"""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from branchfit.nn.kernels.session import Session

_DOMAIN = "com.microsoft"
_ELEMENTS = {torch.float32: 1, torch.int8: 3}


def operator_session(
    name: str, inputs: Mapping[str, Tensor | None], given: Sequence[str], outputs: Sequence[str], **attributes: int
) -> Session:
    """`inputs` are in the operator's order. None is left out, unless that input is `given` at each call, in fp32."""
    constants = {key: constant for key, constant in inputs.items() if constant is not None}
    node = _message(
        *((1, key if key in constants or key in given else "") for key in inputs),
        *((2, key) for key in outputs),
        (4, name),
        *((5, _message((1, key), (3, value), (20, 2))) for key, value in attributes.items()),
        (7, _DOMAIN),
    )
    floats = _message((1, _message((1, _ELEMENTS[torch.float32]))))
    graph = _message(
        (1, node),
        (2, name),
        *((5, _tensor(key, constant)) for key, constant in constants.items()),
        *((11, _message((1, key), (2, floats))) for key in given),
        *((12, _message((1, key), (2, floats))) for key in outputs),
    )
    versions = (8, _message((2, 18))), (8, _message((1, _DOMAIN), (2, 1)))
    return Session(_message((1, 9), (7, graph), *versions))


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
