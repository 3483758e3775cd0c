"""The device and precision that suit the machine."""

import functools
import re
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from branchfit.console import log
from branchfit.errors import BranchFitError
from branchfit.nn.autocast import no_autocast
from branchfit.nn.encoders.base import BaseEncoderSpec, Encoder
from branchfit.nn.encoders.int8 import try_int8, use_int8
from branchfit.nn.kernels.bf16 import bf16_is_faster
from branchfit.store.compiled import bert_config, compiled
from branchfit.store.encoder import SavedEncoder

# What a token's state is kept in.
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16, "int8": torch.float16}
# Of a transformer's states on random tokens, as a share of their spread. The default encoders measure under 0.06
# and e5-base-v2 0.11. A head that learns from them is as accurate as in fp32, and that has been checked no further.
_MOST_INT8_ERROR = 0.12
# An architecture that PyTorch was compiled for, such as sm_75, sm_90a or compute_120.
_CUDA_BUILD = re.compile(r"(?P<kind>sm|compute)_(?P<major>\d+)(?P<minor>\d)(?P<suffix>[af]?)")


@dataclass(frozen=True)
class Compute:
    device: torch.device
    precision: str
    automatic: bool = False
    """Whether the precision may still change to suit the encoder."""

    @classmethod
    def choose(cls, device: str = "auto", precision: str = "auto") -> "Compute":
        chosen = _device(device)
        if precision == "auto":
            return cls(chosen, _fastest_float(chosen), automatic=True)
        if precision not in DTYPES:
            raise BranchFitError(f"precision {precision!r} is unknown: use auto, {', '.join(DTYPES)}")
        if chosen.type == "cpu" and precision == "fp16":
            raise BranchFitError("fp16 needs a GPU: on a CPU, use the precision auto, fp32 or bf16")
        if precision == "int8" and not _has_int8(chosen):
            raise BranchFitError("int8 needs an x86 CPU with AVX2 as the device: use the precision auto")
        return cls(chosen, precision)

    def suited_to(self, spec: BaseEncoderSpec) -> "Compute":
        return replace(self, precision=_fastest_float(self.device, spec.overflows_fp16)) if self.automatic else self

    def open_frozen(self, saved: SavedEncoder, cache: Path | None, heads_suit_int8: bool) -> tuple[Encoder, "Compute"]:
        """An encoder that will not train, in its fastest form, and the precision that it then runs in.

        int8 changes a label or two in a hundred on a transformer, so `auto` takes it only for heads that learn from it.
        """
        config = bert_config(saved) if _has_int8(self.device) else None
        wants_int8 = self.precision == "int8" or (self.automatic and heads_suit_int8)
        if config and (wants_int8 or self.precision == "fp32"):
            graph = compiled(saved, config, wants_int8, cache)
            if graph and (graph.error <= _MOST_INT8_ERROR or not self.automatic):
                return graph.encoder, Compute(self.device, "int8" if wants_int8 else "fp32")
            if graph:
                return self.open_frozen(saved, cache, heads_suit_int8=False)
        encoder = saved.load()
        return encoder, self.prepare_frozen(encoder, saved.manifest.vocab_size)

    def prepare_frozen(self, encoder: Encoder, vocab_size: int) -> "Compute":
        """As `open_frozen`, for one that is loaded already. Gradients can still pass through a transformer."""
        encoder.requires_grad_(False).eval().to(self.device)
        encoder.frozen = True
        if self.precision == "int8":
            use_int8(encoder)
        if self.tries_int8 and try_int8(encoder, vocab_size):
            return Compute(self.device, "int8")
        return self.suited_to(encoder.spec)

    @property
    def in_floats(self) -> "Compute":
        """For work that int8 cannot do."""
        return Compute.choose(str(self.device)) if self.precision == "int8" else self

    @property
    def tries_int8(self) -> bool:
        return self.automatic and _has_int8(self.device)

    @property
    def dtype(self) -> torch.dtype:
        return DTYPES[self.precision]

    def autocast(self) -> AbstractContextManager[object]:
        if self.device.type == "cuda" and self.precision == "fp32":
            # Left alone, cuDNN's LSTM multiplies in TF32, which has no more digits than fp16.
            return torch.backends.cudnn.flags(enabled=True, allow_tf32=False)
        if self.precision in ("bf16", "fp16"):
            return torch.autocast(self.device.type, self.dtype)
        return no_autocast(self.device)


def _device(name: str) -> torch.device:
    # Apple's MPS is never picked: its LSTM is reported to give wrong gradients.
    if name == "auto":
        return _automatic_device()
    try:
        device = torch.device("cuda" if name == "gpu" else name)
    except RuntimeError:
        raise BranchFitError(f"device {name!r} is unknown: use auto, cpu, cuda or cuda:N") from None
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise BranchFitError(f"device {name!r} was asked for, but PyTorch sees no such GPU: use cpu")
    if device.type != "cuda" and not (device.type == "cpu" or (name == "mps" and torch.mps.is_available())):
        raise BranchFitError(f"device {name!r} is not available: use auto, cpu or cuda")
    if device.type == "cuda" and (reason := _lacks_kernels(device)):
        raise BranchFitError(f"{reason}, or use the device cpu")
    return device


def _automatic_device() -> torch.device:
    """The current GPU, or else the first other that can be used, or else the CPU."""
    if not torch.cuda.is_available():
        return torch.device("cpu")
    gpus = [torch.device("cuda"), *(torch.device("cuda", index) for index in range(torch.cuda.device_count()))]
    for gpu in gpus:
        if not _lacks_kernels(gpu):
            return gpu
    _warn_once(f"the CPU is used, since {_lacks_kernels(gpus[0])}")
    return torch.device("cpu")


@functools.cache
def _warn_once(message: str) -> None:
    log.warning(message)


def _lacks_kernels(gpu: torch.device) -> str | None:
    """Why this build of PyTorch cannot run on the GPU, with the fix. A trial would take memory on it for good."""
    builds = [build for name in torch.cuda.get_arch_list() if (build := _CUDA_BUILD.fullmatch(name))]
    # AMD's architectures have other names, and no such rule.
    if not builds:
        return None
    capability = torch.cuda.get_device_capability(gpu)
    if any(_runs_on(build, capability) for build in builds):
        return None
    return (
        f"this PyTorch has no kernels for the {torch.cuda.get_device_name(gpu)}, of compute capability "
        f"{capability[0]}.{capability[1]}: install a build that has, from pytorch.org"
    )


def _runs_on(build: re.Match[str], capability: tuple[int, int]) -> bool:
    """Machine code (`sm`) runs on later GPUs of its generation, and PTX (`compute`) on all later ones."""
    oldest = (int(build["major"]), int(build["minor"]))
    if build["suffix"] == "a":
        return capability == oldest
    spans_generations = build["kind"] == "compute" and not build["suffix"]
    return capability >= oldest and (spans_generations or capability[0] == oldest[0])


def _has_int8(device: torch.device) -> bool:
    wide = torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
    return device.type == "cpu" and wide and torch.backends.mkldnn.is_available()


def _fastest_float(device: torch.device, overflows_fp16: bool = False) -> str:
    if device.type == "cuda" and overflows_fp16:
        # Before Ampere, bf16 is only emulated.
        return "bf16" if torch.cuda.get_device_capability(device)[0] >= 8 else "fp32"
    if device.type == "cuda":
        # cuDNN's LSTM runs in fp16 on every GPU, and in bf16 only on some.
        return "fp16"
    return "bf16" if device.type == "cpu" and bf16_is_faster() else "fp32"
