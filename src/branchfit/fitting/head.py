"""Fit one head in memory, as `stage=classifier` would from the same rows and seed.

A fit draws from its own generator and changes nothing that it is given, so any number can run at once in threads.
"""

from collections.abc import Sequence
from copy import deepcopy
from typing import Generic, NamedTuple

import torch

from branchfit.errors import BranchFitError
from branchfit.features.pooling import pooled_vectors, read_logits
from branchfit.features.states import States
from branchfit.fitting.calibration import AnyTask, calibrate, round_as_saved
from branchfit.fitting.examples import Examples
from branchfit.fitting.head_groups import HeadGroups, HeadJob
from branchfit.fitting.loss import PooledRows, heads_loss
from branchfit.fitting.optimiser import adamw, clip_gradients, group_rates, set_rates, step_seed
from branchfit.fitting.parts.hybrid import Member, complete
from branchfit.fitting.phases import plan_phases
from branchfit.fitting.start import Recipe, new_readout, standardise
from branchfit.nn.randomness import drawing_from
from branchfit.nn.readout import Readout


class FittedHead(NamedTuple, Generic[AnyTask]):
    readout: Readout
    task: AnyTask
    """With its threshold."""


def fit_head(
    states: States,
    train: Examples,
    task: AnyTask,
    recipe: Recipe,
    held_out: Examples | None = None,
    start: Readout | None = None,
    names: Sequence[int] = (),
) -> FittedHead[AnyTask]:
    """`task` knows its labels. `held_out` sets the calibration, the threshold and the weights of a hybrid head's parts.

    A copy of `start` takes the place of a new head, and keeps its own layers, sizes, dropouts, feature scales and
    adapter. `names` holds the document of each class's name, for a hybrid head.
    """
    if not recipe.schedule.trains_top_group_only or recipe.schedule.like_lengths:
        raise BranchFitError("a head is fitted in memory on fixed states, in random batches: use schedule=head_only")
    if not train.documents:
        raise BranchFitError("there is no row to fit a head on: label some")
    if start is None:
        readout = new_readout(recipe, states.widths, task, train.targets).to(states.device)
        standardise([readout], states, train.documents)
    elif start.outputs == len(task.labels):
        # The states are keyed by the adapter itself, so it is shared.
        readout = deepcopy(start, {id(start.selection.adapter): start.selection.adapter}).to(states.device)
        readout.clear_terms()
    else:
        raise BranchFitError(f"the starting head has {start.outputs} outputs, and the task {len(task.labels)} labels")
    _train(HeadJob(readout, task, tuple(train.documents), train.targets), states, recipe)
    readout.eval().requires_grad_(False)
    if readout.terms:
        complete([Member(readout, states, train, held_out, names)], task)
    round_as_saved(readout)
    documents, targets = held_out or ((), train.targets[:0])
    return FittedHead(readout, calibrate([readout], task, read_logits(states, documents, [readout])[0], targets))


@torch.enable_grad()
def _train(job: HeadJob, states: States, recipe: Recipe) -> None:
    schedule, readout, generator = (
        recipe.schedule,
        job.readout.requires_grad_(True).train(),
        torch.Generator(states.device),
    )
    groups = HeadGroups.on_schedule([job], schedule, recipe.seed)
    with drawing_from(generator):
        for phase in plan_phases(schedule, groups.steps_per_epoch, 1, recipe.max_steps):
            optimiser = adamw([list(readout.parameters())], schedule)
            for step in phase.steps:
                rates = [rate * readout.head_spec.rate_scale for rate in group_rates(schedule, phase, step)]
                set_rates(optimiser, rates, schedule, phase, step)
                [(rows, _)] = groups.step(step)
                generator.manual_seed(step_seed(recipe.seed, step, rank=0))
                [vectors] = pooled_vectors(states, [job.documents[row] for row in rows], [readout])
                generator.manual_seed(step_seed(recipe.seed, step, rank=None))
                heads_loss([PooledRows(job, rows, vectors)], schedule.label_smoothing)[0].backward()
                clip_gradients(readout, schedule)
                optimiser.step()
                optimiser.zero_grad()
    if not all(weight.isfinite().all() for weight in readout.parameters()):
        raise BranchFitError("the loss is not finite: lower schedule.lr")
