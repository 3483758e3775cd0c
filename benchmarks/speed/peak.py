"""The machine's best rate for one large matrix product, in operations a second, by precision."""

import torch
from job import now

_ROWS, _INPUTS, _OUTPUTS = 1024, 1152, 4608


def _rate(product) -> float:
    times = []
    for _ in range(20):
        began = now()
        product()
        times.append(now() - began)
    return 2 * _ROWS * _INPUTS * _OUTPUTS / min(times)


def _floats(device: str, dtype: torch.dtype) -> float:
    inputs, weight = (torch.randn(rows, _INPUTS, device=device, dtype=dtype) for rows in (_ROWS, _OUTPUTS))
    plain = _rate(lambda: inputs @ weight.T)
    if device == "cuda":
        return plain
    packed = torch.ops.mkldnn._reorder_linear_weight(weight, _ROWS)
    return max(plain, _rate(lambda: torch.ops.mkldnn._linear_pointwise(inputs, packed, None, "none", [], "")))


def _integers() -> float:
    inputs = torch.randint(256, (_ROWS, _INPUTS), dtype=torch.uint8)
    packed = torch.ops.onednn.qlinear_prepack(torch.randint(-64, 64, (_OUTPUTS, _INPUTS), dtype=torch.int8), None)
    rest = torch.ones(_OUTPUTS), torch.zeros(_OUTPUTS, dtype=torch.long), None, 1.0, 0, torch.float32, "none", [], ""
    return _rate(lambda: torch.ops.onednn.qlinear_pointwise(inputs, 1.0, 0, packed, *rest))


def peaks(device: str, precisions: set[str]) -> dict[str, float]:
    floats = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
    return {name: _integers() if name == "int8" else _floats(device, floats[name]) for name in sorted(precisions)}
