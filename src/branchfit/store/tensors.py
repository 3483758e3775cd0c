"""A safetensors file with a JSON description, a format version and, from format 2, a checksum."""

import hashlib
import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor, nn

from branchfit.errors import BranchFitError
from branchfit.files import atomic, digest

FORMAT = 2


class DamagedFileError(BranchFitError):
    def __init__(self, path: Path, how: str = "is truncated or damaged") -> None:
        super().__init__(f"{path} {how}: copy it again from the run that made it")


def write_tensors(
    path: Path, tensors: Mapping[str, Tensor], description: Mapping[str, Any], version: int = FORMAT
) -> None:
    tensors = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
    written = with_format(description, tensors) if version == FORMAT else {"format": version, **description}
    metadata = {"branchfit": json.dumps(written, separators=(",", ":"))}
    with atomic(path) as scratch:
        scratch.touch()
        # safetensors writes for the owner alone, which would lock a service's account out.
        mode = scratch.stat().st_mode
        try:
            save_file(tensors, scratch, metadata)
        except SafetensorError as error:
            raise OSError(f"cannot write {path}: {error}") from None
        scratch.chmod(mode)


@contextmanager
def opened(path: Path) -> Iterator[Any]:
    """For reading a part, which the checksum then cannot vouch for."""
    try:
        # With a memory map, overwriting the file in mid-read would end the process with SIGBUS.
        with safe_open(path, "pt", backend="pread") as file:
            yield file
    except (SafetensorError, ValueError, RuntimeError):
        raise DamagedFileError(path) from None
    except KeyError:
        raise DamagedFileError(path, "was not written by BranchFiT") from None


def written_description(file: Any) -> Any:
    return json.loads((file.metadata() or {})["branchfit"])


def read_tensors(path: Path) -> tuple[dict[str, Tensor], dict[str, Any]]:
    with opened(path) as file:
        description = written_description(file)
        # Copied into torch's own memory, which is aligned for its kernels.
        tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
    return tensors, without_format(description, path, tensors)


def with_format(description: Mapping[str, Any], tensors: Mapping[str, Tensor] | None = None) -> dict[str, Any]:
    """As it is written: with the version, and a checksum of itself and the tensors."""
    # Through JSON, so that it is summed as it will be read.
    written: dict[str, Any] = json.loads(json.dumps({"format": FORMAT, **description}))
    return written | {"checksum": _checksum(written, tensors or {})}


def without_format(description: object, path: Path, tensors: Mapping[str, Tensor] | None = None) -> dict[str, Any]:
    if not isinstance(description, dict) or not isinstance(version := description.get("format"), int):
        raise DamagedFileError(path, "names no format version")
    if version > FORMAT:
        raise BranchFitError(f"{path} has format {version}, and this BranchFiT reads up to {FORMAT}: upgrade BranchFiT")
    rest = {key: value for key, value in description.items() if key != "checksum"}
    if (version != 1 or "checksum" in description) and description.get("checksum") != _checksum(rest, tensors or {}):
        raise DamagedFileError(path, "is damaged, as it does not match its checksum")
    return {key: value for key, value in rest.items() if key != "format"}


def _checksum(description: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> str:
    contents = {
        name: (str(own.dtype), own.shape, hashlib.sha256(own.flatten().view(torch.uint8).numpy().data).hexdigest())
        for name, own in tensors.items()
    }
    return digest(description, contents)[:32]


def halve_matrices(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Large matrices in fp16. Vectors and small matrices cost little, and stay exact."""
    return {name: t.half() if t.dim() > 1 and t.numel() >= 1000 else t for name, t in tensors.items()}


def load_weights(module: nn.Module, tensors: Mapping[str, Tensor], path: Path) -> None:
    try:
        module.load_state_dict(tensors)
    except RuntimeError:
        raise DamagedFileError(path, "does not fit its own description") from None
