"""The device and precision that suit the machine."""

from contextlib import AbstractContextManager
from dataclasses import dataclass

import torch

from branchfit.errors import BranchFitError

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


@dataclass(frozen=True)
class Compute:
    device: torch.device
    precision: str

    @classmethod
    def choose(cls, device: str = "auto", precision: str = "auto") -> "Compute":
        chosen = _device(device)
        if precision == "auto":
            precision = _fastest_precision(chosen)
        if precision not in DTYPES:
            raise BranchFitError(f"precision {precision!r} is unknown: use auto, {', '.join(DTYPES)}")
        if chosen.type == "cpu" and precision == "fp16":
            raise BranchFitError("fp16 needs a GPU: on a CPU, use the precision auto, fp32 or bf16")
        return cls(chosen, precision)

    @property
    def dtype(self) -> torch.dtype:
        return DTYPES[self.precision]

    def autocast(self) -> AbstractContextManager[object]:
        if self.device.type == "cuda" and self.precision == "fp32":
            # Left alone, cuDNN's LSTM multiplies in TF32, which has no more digits than fp16.
            return torch.backends.cudnn.flags(enabled=True, allow_tf32=False)
        return torch.autocast(self.device.type, self.dtype, enabled=self.precision != "fp32")


def _device(name: str) -> torch.device:
    # Apple's MPS is never picked: its LSTM is reported to give wrong gradients.
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        device = torch.device("cuda" if name == "gpu" else name)
    except RuntimeError:
        raise BranchFitError(f"device {name!r} is unknown: use auto, cpu, cuda or cuda:N") from None
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise BranchFitError(f"device {name!r} was asked for, but PyTorch sees no such GPU: use cpu")
    if device.type != "cuda" and not (device.type == "cpu" or (name == "mps" and torch.mps.is_available())):
        raise BranchFitError(f"device {name!r} is not available: use auto, cpu or cuda")
    return device


def _fastest_precision(device: torch.device) -> str:
    if device.type == "cuda":
        # cuDNN's LSTM runs in fp16 on every GPU, and in bf16 only on some.
        return "fp16"
    # Without these instructions bf16 is emulated, and slower than fp32.
    native = device.type == "cpu" and torch.backends.mkldnn.is_available() and torch.cpu._is_avx512_bf16_supported()
    return "bf16" if native else "fp32"
