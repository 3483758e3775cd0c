"""What turns a trained head into one to save: its linear parts, their weights, its calibration and its summary."""

from collections.abc import Sequence

import torch
from torch import Tensor

from branchfit.core.heads import Head, split_logits
from branchfit.distributed.ranks import Ranks
from branchfit.features.states import States
from branchfit.fitting.calibration import calibrate, round_as_saved
from branchfit.fitting.examples import Examples
from branchfit.fitting.parts.hybrid import Member, complete
from branchfit.fitting.parts.new_classes import add_classes
from branchfit.fitting.summary import summarise
from branchfit.nn.summary import Summary
from branchfit.tasks.base import Classes


def fit_parts(head: Head, training: Sequence[Examples] | None = None, weigh: bool = True) -> None:
    """Solve for a hybrid head's linear parts, and weigh all its parts by their out-of-fold logits.

    `training` replaces each fold's rows. Without `weigh`, no held-out label has a say.
    """
    if not head.readouts[0].terms:
        return
    training = training or [head.examples("train", fold.rows) for fold in head.folds]
    held_out = head.held_out(head.plan.evidence) if weigh else {}
    members = [
        Member(fold.readout, fold.states, examples, held_out.get(fold), head.plan.names)
        for fold, examples in zip(head.folds, training, strict=True)
    ]
    head.ensemble = complete(members, head.plan.task)


def calibrate_heads(heads: Sequence[Head], ranks: Ranks) -> None:
    """Round the heads as their files will, then fit calibrations and thresholds to the held-out rows."""
    for head in heads:
        for readout in head.readouts:
            round_as_saved(readout)
    held_out = split_logits(heads, "validation", ranks)
    for head in heads:
        plan = head.plan
        logits = held_out.get(plan.name, torch.zeros(0, len(plan.task.labels)))
        targets = plan.targets.get("validation", plan.targets["train"][:0])
        rows = plan.evidence(range(len(targets)))
        plan.task = calibrate(head.readouts, plan.task, logits[rows], targets[rows])


def add_classes_from_names(head: Head) -> None:
    """Those that have no row: to a calibrated head, and to its plan's task and targets."""
    plan = head.plan
    if not plan.from_names:
        return
    shifted = head.with_shifted_folds()
    held_out = shifted.held_out(plan.evidence)
    members = [
        Member(fold.readout, fold.states, head.examples("train", fold.rows), held_out.get(fold), plan.name_documents)
        for fold in shifted.folds
    ]
    assert isinstance(plan.task, Classes)
    plan.task = plan.task.with_labels(list(plan.from_names))
    plan.targets = {split: plan.task.targets(rows.cells) for split, rows in plan.rows.items()}
    for fold, grown in zip(head.folds, add_classes(members, head.readouts, plan.task), strict=True):
        fold.readout = grown
    round_as_saved(head.readouts[0])


def summary_of(head: Head, frozen: States, joined: tuple[Tensor, Tensor] | None = None) -> Summary:
    """Of a finished head, whose training rows `frozen` holds without an adapter. It needs no other rank.

    A level of a taxonomy has `joined` logits for its validation rows, with the n-grams and without.
    """
    plan = head.plan
    held_out = head.held_out(plan.fair)
    members = [
        (fold.readout, fold.states, head.examples("train", fold.rows), held_out.get(fold)) for fold in head.folds
    ]
    repeat_groups = {
        fold.readout: [plan.repeats["validation"][row] for row in plan.fair(rows)]
        for fold, rows in head.scorers("validation").items()
    }
    in_taxonomy = {
        fold.readout: [logits[plan.fair(rows)] for logits in joined or ()]
        for fold, rows in head.scorers("validation").items()
    }
    return summarise(plan.task, members, frozen, repeat_groups, in_taxonomy)
