"""What is done to a trained head before it is saved: rounding, calibration and a decision threshold."""

from collections.abc import Iterable
from typing import TypeVar

from torch import Tensor, nn

from branchfit.nn.readout import Readout
from branchfit.store.tensors import halve_matrices
from branchfit.tasks.base import Task

AnyTask = TypeVar("AnyTask", bound=Task)


def round_as_saved(heads: nn.Module) -> None:
    """First, so that what is calibrated and scored is what the file will hold."""
    heads.load_state_dict(halve_matrices(heads.state_dict()))


def calibrate(readouts: Iterable[Readout], task: AnyTask, logits: Tensor, targets: Tensor) -> AnyTask:
    """Fit the readouts' scale and shift to held-out rows, of which there may be none. Gives the tuned task."""
    scale, shift = task.calibration(logits, targets)
    for readout in readouts:
        readout.calibrate(scale, shift)
    return task.tuned(logits * scale + shift, targets) if len(targets) else task
