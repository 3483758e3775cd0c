"""Checkpoints, as safetensors. The two newest are kept, so that a damaged one costs little."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torch import Tensor

from branchfit.console import log
from branchfit.run.outcome import History
from branchfit.store.tensors import DamagedFileError, read_tensors, write_tensors

_SECTIONS = ("weights", "optimizer", "carried", "callbacks")


@dataclass
class Checkpoint:
    step: int = 0
    """How many steps are done."""
    weights: dict[str, Tensor] = field(default_factory=dict)
    optimizer: dict[str, Tensor] = field(default_factory=dict)
    carried: dict[str, Tensor] = field(default_factory=dict)
    precision: dict[str, Any] = field(default_factory=dict)
    history: History = field(default_factory=list)
    callbacks: dict[str, Tensor] = field(default_factory=dict)


def save_checkpoint(folder: Path, checkpoint: Checkpoint) -> None:
    tensors = {f"{part}/{name}": tensor for part in _SECTIONS for name, tensor in getattr(checkpoint, part).items()}
    description = {"step": checkpoint.step, "precision": checkpoint.precision, "history": checkpoint.history}
    write_tensors(folder / f"step-{checkpoint.step:09d}.safetensors", tensors, description)
    keep_newest(folder, 2)


def keep_newest(folder: Path, count: int) -> None:
    for path in _newest_first(folder)[count:]:
        path.unlink()


def load_checkpoint(folder: Path) -> Checkpoint:
    """The newest whole checkpoint, or an empty one at step 0."""
    for path in _newest_first(folder):
        try:
            tensors, description = read_tensors(path)
        except DamagedFileError:
            log.warning(f"{path} is damaged, so the run goes on from an earlier step")
            continue
        checkpoint = Checkpoint(**description)
        for key, tensor in tensors.items():
            part, _, name = key.partition("/")
            getattr(checkpoint, part)[name] = tensor
        return checkpoint
    return Checkpoint()


def _newest_first(folder: Path) -> list[Path]:
    return sorted(folder.glob("step-*.safetensors"), reverse=True)
