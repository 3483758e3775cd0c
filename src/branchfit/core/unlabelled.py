"""What a finished hybrid head learns from unlabelled texts: where its classes lie, and how common each is.

Only the saved readout learns it, so the texts are encoded once. Cross-validation therefore scores the labels alone.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from branchfit.core.heads import Head, split_logits
from branchfit.data.head_plan import HeadPlan
from branchfit.distributed.ranks import Ranks
from branchfit.features.pooling import joined_means, read_outputs
from branchfit.features.states import States
from branchfit.fitting.calibration import round_as_saved
from branchfit.fitting.class_shares import share_beyond_chance, share_shift
from branchfit.fitting.parts.hybrid import Member, with_guesses
from branchfit.fitting.parts.names import skill_score
from branchfit.fitting.parts.neighbours import add_neighbours, neighbours_share
from branchfit.fitting.parts.zero_shot import FEWEST_TEXTS_A_CLASS
from branchfit.fitting.summary import expected_counts
from branchfit.nn.summary import Summary
from branchfit.tasks.base import Classes
from branchfit.tasks.single_label import SingleLabel

# Sharper than the model's own probabilities, or every centre would move towards the middle of all texts.
SHARPNESS = 2
# A weak model's lean towards one class would pass for that class being common.
SKILLS_AT_NO_AND_FULL_TRUST = (0.2, 0.6)
UNMEASURED_TRUST = 0.5


def share_of_neighbours(plan: HeadPlan, pool: Sequence[int]) -> float:
    """Before the head trains, since the neighbours need the texts' states without an adapter."""
    task = plan.task
    # A threshold, and the bar for a class with no row, are set on the folds, which learn from no neighbours.
    if not isinstance(task, SingleLabel) or task.threshold is not None or plan.from_names or plan.taxonomy:
        return 0
    return neighbours_share(len(task.labels), len(plan.rows["train"]), len(pool))


def learn_from_unlabelled(head: Head, frozen: States, pool: Sequence[int], unlabelled_rows: int, share: float) -> None:
    """`pool` is a sample of the `unlabelled_rows`, and `share` is that of the neighbours. The head is calibrated."""
    task = head.plan.task
    # A taxonomy's levels are decided together, and would each count the shift again.
    if not isinstance(task, Classes) or head.ensemble is None or head.plan.taxonomy:
        return
    saved = head.folds[0]
    train = head.examples("train", saved.rows)

    [outputs] = read_outputs(saved.states, pool, [saved.readout])
    held_out = split_logits([head], "validation", Ranks()).get(head.plan.name)
    if isinstance(task, SingleLabel):
        trust = UNMEASURED_TRUST if held_out is None else _trust_in_shares(head, held_out)
        shift = trust * share_shift(task, outputs.logits, train.targets, unlabelled_rows)
        if len(pool) >= FEWEST_TEXTS_A_CLASS * len(task.labels):
            member = Member(saved.readout, saved.states, train, None, head.plan.names)
            guesses = task.probabilities(SHARPNESS * (outputs.logits + shift))
            with_guesses(head.ensemble, member, task, outputs.means, guesses).install(saved.readout.add_terms())
            round_as_saved(saved.readout)
            [outputs] = read_outputs(saved.states, pool, [saved.readout])
            shift = trust * share_shift(task, outputs.logits, train.targets, unlabelled_rows)
    elif held_out is None:
        return
    else:
        # Labels share one calibration, so even the labelled rows' own texts would seem to have other shares. The
        # thresholds allow for that already, and moving by it would lose the rare labels.
        shift = share_shift(task, outputs.logits, train.targets, unlabelled_rows)
        shift = shift - share_shift(task, held_out, train.targets, unlabelled_rows)
        shift = shift * share_beyond_chance(task.probabilities(outputs.logits), task.probabilities(held_out))
    saved.readout.calibrate(torch.ones(()), shift)
    head.share_shift = shift
    if share:
        frozen_means = joined_means(frozen, pool, saved.readout.without_adapter())
        add_neighbours(saved.readout, outputs.logits + shift, outputs.means, frozen_means, share)
        round_as_saved(saved.readout)


def with_shares_of_all_rows(summary: Summary, head: Head, pool: Sequence[int], unlabelled_rows: int) -> Summary:
    """`drift` compares a file with the shares that the head expects, and those are no longer the labelled rows'."""
    task = head.plan.task
    evidence = summary.evidence
    if head.share_shift is None or not any(evidence.predicted):
        return summary
    assert isinstance(task, Classes)
    saved = head.folds[0]
    labelled = head.plan.documents["train"]
    [outputs] = read_outputs(saved.states, [*labelled, *pool], [saved.readout])
    of_labelled = expected_counts(task, outputs.logits[: len(labelled)])
    of_unlabelled = expected_counts(task, outputs.logits[len(labelled) :]) * unlabelled_rows / len(pool)
    # As many rows as were read, since that says how sure the shares are.
    counts = (of_labelled + of_unlabelled) * len(outputs.logits) / (len(labelled) + unlabelled_rows)
    changes = {"predicted": tuple(counts.round().long().tolist())}
    wordless = evidence.wordless and evidence.wordless.model_copy(update=changes)
    return replace(summary, evidence=evidence.model_copy(update={**changes, "wordless": wordless}))


def _trust_in_shares(head: Head, held_out: Tensor) -> float:
    targets = head.plan.targets["validation"]
    is_known = targets < held_out.shape[1]
    skill = skill_score(held_out[is_known], head.plan.task, targets[is_known])
    return float(np.interp(skill, SKILLS_AT_NO_AND_FULL_TRUST, (0, 1)))
