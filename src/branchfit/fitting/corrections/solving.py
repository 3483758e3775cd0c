"""Fit the change to the corrections, beside made-up rows that should keep their logits."""

from collections.abc import Collection

import torch
from torch import Tensor
from torch.nn import functional

from branchfit.fitting.corrections.change import Change, Corrections, padded
from branchfit.fitting.corrections.mistakes import apart_from, mistake_loss
from branchfit.fitting.corrections.redefinition import Answer, among, answers
from branchfit.fitting.corrections.rehearsal import anywhere, around_clusters
from branchfit.fitting.corrections.remembering import remembering
from branchfit.fitting.parts.linear import minimise
from branchfit.nn.readout import Outputs, Readout
from branchfit.nn.summary import Summary
from branchfit.nn.terms import unit_centred
from branchfit.tasks.base import CERTAIN, Classes, Task

_INVERSE_REGULARISATION = 20
# A head is surer of its training rows than of new texts, so the made-up rows are softened.
_TEMPERATURE = 2
# Beside 1 for a row that teaches something new. The head has learned many rows like an ordinary one already.
_ORDINARY_WEIGHT = 0.15
_USUAL_ODDS_OF_A_MISTAKE = 0.2
_SHARE_OF_A_NEW_KIND = 0.75


def fit_change(
    readout: Readout,
    summary: Summary | None,
    task: Task,
    given: Corrections,
    ngrams: bool,
    redefined: Collection[Answer],
) -> Change:
    """`task` has any new classes after the readout's own."""
    outputs = len(task.labels)
    centre = _centre(readout, summary, given.outputs)
    if summary:
        released = among(answers(task, summary.clusters.outputs.logits), redefined)
        rehearsal = around_clusters(summary.clusters, released)
    else:
        rehearsal = anywhere(given.outputs.logits, centre)

    memberships = task.memberships(given.targets)
    in_new_class = memberships[:, readout.outputs : outputs].sum(1) > 0
    is_meant = in_new_class | among(answers(task, given.outputs.logits), redefined)
    of_new_kind = ~is_meant & _are_of_a_new_kind(summary, given)
    is_ordinary = ~is_meant & ~of_new_kind
    is_mistake = is_ordinary & _are_wrong(task, given)
    representative = _representative_share(summary, int(is_mistake.sum()), int((is_ordinary & ~is_mistake).sum()))
    weights = torch.where(is_ordinary, _ORDINARY_WEIGHT, 1) * torch.where(is_mistake, representative, 1)
    # A new class weighs as much as an old one.
    groups = memberships.argmax(1)
    rows_a_class = rehearsal.weights.sum() / readout.outputs
    weights = weights.where(~in_new_class, (rows_a_class / groups.bincount()[groups]).clamp(min=1))
    lessons = None
    if summary and isinstance(task, Classes) and representative < 1:
        lessons = mistake_loss(task, summary.clusters, given.rows(is_mistake.nonzero()[:, 0].tolist()), centre)

    unit = task.starting_affine(given.targets)[0]
    start = padded(torch.zeros(1, readout.outputs), outputs, float(rehearsal.outputs.logits.mean()))[0]
    wanted = task.certain_logits(given.targets)
    kept = padded(rehearsal.outputs.logits, outputs, -CERTAIN)
    both = Outputs.joined([given.outputs, rehearsal.outputs])
    features = functional.pad(unit_centred(both.means, centre), (0, 1), value=1)
    if summary and of_new_kind.any():
        # A text between two classes is novel too, and must not move the boundary.
        rows = of_new_kind.nonzero()[:, 0]
        features[rows] = functional.pad(apart_from(summary.clusters, features[rows, :-1], centre), (0, 1))
    before = padded(both.logits, outputs) + start

    def loss(added: Tensor) -> Tensor:
        corrected, rehearsed = (before + unit * (features @ added)).split([len(wanted), len(kept)])
        total = weights @ task.divergences(corrected, wanted)
        total = total + rehearsal.weights @ task.divergences(rehearsed, kept, _TEMPERATURE)
        if lessons:
            total = total + _ORDINARY_WEIGHT * (1 - representative) * lessons(added[:-1], added[-1])
        return total

    solved = unit * minimise(loss, (features.shape[1], outputs), _INVERSE_REGULARISATION)
    change = Change(centre, solved[:-1], solved[-1] + start, torch.zeros(0, dtype=torch.long), torch.zeros(0, outputs))
    return remembering(change, readout.terms, task, given) if ngrams and readout.head_spec.may_hold_ngrams else change


def _centre(readout: Readout, summary: Summary | None, outputs: Outputs) -> Tensor:
    if readout.terms:
        return readout.terms.centre.cpu()
    if summary:
        return summary.clusters.centre
    return readout.mean.cpu() if readout.layers_spec.standardise else outputs.means.mean(0)


def _are_wrong(task: Task, given: Corrections) -> Tensor:
    logits = padded(given.outputs.logits, len(task.labels), -CERTAIN)
    if isinstance(task, Classes):
        return ~task.are_right(logits, given.targets)
    return task.doubts(logits, given.targets) > 0.5


def _are_of_a_new_kind(summary: Summary | None, given: Corrections) -> Tensor:
    """The novel texts, if nearly all are. No right answers lie near them."""
    if summary is None:
        return torch.zeros(len(given.targets), dtype=torch.bool)
    is_novel = summary.novelty(given.outputs) > 1
    return is_novel & (is_novel.float().mean() >= _SHARE_OF_A_NEW_KIND)


def _representative_share(summary: Summary | None, mistakes: int, confirmations: int) -> float:
    """Of the mistakes, the share that a random sample with so many right answers would have."""
    odds = _USUAL_ODDS_OF_A_MISTAKE
    if summary and summary.evidence.cut_offs:
        _, rows, wrong = summary.evidence.cut_offs[-1]
        odds = (wrong + 1) / (rows - wrong + 1)
    return min(1, (1 + odds * confirmations) / max(1, mistakes))
