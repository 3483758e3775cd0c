"""A safetensors file with a JSON description and a format version."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor, nn

from branchfit.errors import BranchFitError
from branchfit.files import atomic

FORMAT = 2


class DamagedFileError(BranchFitError):
    def __init__(self, path: Path, how: str = "is truncated or damaged") -> None:
        super().__init__(f"{path} {how}: copy it again from the run that made it")


def write_tensors(
    path: Path, tensors: Mapping[str, Tensor], description: Mapping[str, Any], version: int = FORMAT
) -> None:
    metadata = {"branchfit": json.dumps({"format": version, **description}, separators=(",", ":"))}
    with atomic(path) as scratch:
        scratch.touch()
        # safetensors writes for the owner alone, which would lock a service's account out.
        mode = scratch.stat().st_mode
        try:
            save_file({name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}, scratch, metadata)
        except SafetensorError as error:
            raise OSError(f"cannot write {path}: {error}") from None
        scratch.chmod(mode)


def read_tensors(path: Path) -> tuple[dict[str, Tensor], dict[str, Any]]:
    try:
        # With a memory map, overwriting the file in mid-read would end the process with SIGBUS.
        with safe_open(path, "pt", backend="pread") as file:
            description = json.loads((file.metadata() or {})["branchfit"])
            # Copied into torch's own memory, which is aligned for its kernels.
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
    except (SafetensorError, json.JSONDecodeError):
        raise DamagedFileError(path) from None
    except KeyError:
        raise DamagedFileError(path, "was not written by BranchFiT") from None
    return tensors, without_format(description, path)


def without_format(description: object, path: Path) -> dict[str, Any]:
    if not isinstance(description, dict) or not isinstance(version := description.get("format"), int):
        raise DamagedFileError(path, "names no format version")
    if version > FORMAT:
        raise BranchFitError(f"{path} has format {version}, and this BranchFiT reads up to {FORMAT}: upgrade BranchFiT")
    return {key: value for key, value in description.items() if key != "format"}


def halve_matrices(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Large matrices in fp16. Vectors and small matrices cost little, and stay exact."""
    return {name: t.half() if t.dim() > 1 and t.numel() >= 1000 else t for name, t in tensors.items()}


def load_weights(module: nn.Module, tensors: Mapping[str, Tensor], path: Path) -> None:
    try:
        module.load_state_dict(tensors)
    except RuntimeError:
        raise DamagedFileError(path, "does not fit its own description") from None
