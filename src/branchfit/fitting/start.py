"""A head before its first step."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from torch import Tensor

from branchfit.features.states import States
from branchfit.fitting.schedule import HEAD_ONLY, ScheduleSpec
from branchfit.nn.heads import HeadSpec
from branchfit.nn.heads.branching import BranchingSpec
from branchfit.nn.layers import LayersSpec
from branchfit.nn.readout import Readout
from branchfit.tasks.base import Task

_DOCUMENTS_TO_STANDARDISE_ON = 200


@dataclass(frozen=True)
class Recipe:
    """The settings that a head is fitted with."""

    layers: LayersSpec = field(default_factory=LayersSpec)
    head: HeadSpec = field(default_factory=BranchingSpec)
    schedule: ScheduleSpec = HEAD_ONLY
    seed: int = 0


def new_readout(recipe: Recipe, encoder_widths: Sequence[int], task: Task, targets: Tensor) -> Readout:
    """Its weights follow from the seed alone, whichever other heads are fitted."""
    outputs, drop_mult = len(task.labels), recipe.schedule.drop_mult
    readout = Readout(recipe.layers, recipe.head, encoder_widths, outputs, drop_mult, recipe.seed + 1)
    readout.calibrate(*task.starting_affine(targets))
    return readout


def standardise(readouts: Sequence[Readout], states: States, documents: Iterable[int]) -> None:
    """Fix new readouts' feature scales from some training documents. They start with one layer mix, so they agree."""
    first, *others = readouts
    if not first.layers_spec.standardise:
        return
    train = sorted(set(documents))
    batches = states.batches(train[:: max(1, len(train) // _DOCUMENTS_TO_STANDARDISE_ON)])
    first.standardise_on((batch.select(first.selection), batch.mask) for _, batch in batches)
    for readout in others:
        readout.mean.copy_(first.mean)
        readout.scale.copy_(first.scale)
