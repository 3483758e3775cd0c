"""Complete a hybrid head, once its attention is trained: fit its other parts, and weigh them all on held-out rows."""

from collections.abc import Sequence
from dataclasses import replace
from math import log2
from typing import NamedTuple

import torch
from torch import Tensor

from branchfit.features.pooling import joined_means
from branchfit.features.states import States
from branchfit.fitting.adapter import MANY_CLASSES
from branchfit.fitting.examples import Examples
from branchfit.fitting.parts.centroids import fit_centroids
from branchfit.fitting.parts.linear import Likelihood
from branchfit.fitting.parts.mean import Projection, fit_mean
from branchfit.fitting.parts.names import NEGLIGIBLE, fit_names, ranking_skill, skill_score
from branchfit.fitting.parts.ngrams import fit_ngrams, fit_ngrams_from_names, pruned_vocabulary
from branchfit.fitting.parts.weighing import PRIOR_WEIGHTS, Embedded, Ensemble, Part, stacked_weights
from branchfit.nn.heads.hybrid import HybridSpec
from branchfit.nn.readout import Readout
from branchfit.nn.terms import unit_centred
from branchfit.tasks.base import Classes, Task
from branchfit.tasks.multi_label import MultiLabel
from branchfit.tasks.single_label import SingleLabel

PARTS = tuple(PRIOR_WEIGHTS)
_LEAST_SKILL = 0.25
# The centroids hold the names already. A fold that lacks a rare class, or labels that a model gave, would ask for more.
_MOST_FOR_NAMES_AMONG_MANY = 0.25


class Member(NamedTuple):
    """A readout of one head: the one that is saved, or one that leaves a fold out."""

    readout: Readout
    states: States
    train: Examples
    held_out: Examples | None
    names: Sequence[int]
    """The document of each class's name, or none."""

    def embedded(self, documents: Sequence[int]) -> Embedded:
        tokens = [self.states.tokens[document] for document in documents]
        return Embedded(joined_means(self.states, documents, self.readout), tokens)

    def likelihood(self, task: Task) -> Likelihood:
        return Likelihood.of(task, self.train.targets, *self.readout.calibration.view(2, -1).cpu())


def complete(members: Sequence[Member], task: Task) -> Ensemble:
    """Write each readout's linear terms. Gives those of the first, which is saved."""
    ensembles = [_fit_parts(member, task) for member in members]
    ceilings = {}
    if isinstance(task, SingleLabel) and len(task.labels) >= MANY_CLASSES:
        ensembles = _with_evenness(ensembles)
        ceilings["names"] = _MOST_FOR_NAMES_AMONG_MANY
    logits = []
    targets = []
    for member, ensemble in zip(members, ensembles, strict=True):
        if member.held_out:
            logits.append(_part_logits(member, ensemble, member.held_out.documents))
            targets.append(member.held_out.targets)
    if logits:
        # Each fold's own constant answer would lean away from the rows that it left out.
        likelihood = replace(members[0].likelihood(task), targets=torch.cat(targets))
        weights = stacked_weights(torch.cat(logits), likelihood, ensembles[0].weights, ceilings)
        ensembles = [ensemble._replace(weights=weights) for ensemble in ensembles]
    for member, ensemble in zip(members, ensembles, strict=True):
        ensemble.install(member.readout.add_terms())
    return ensembles[0]


def _with_evenness(ensembles: Sequence[Ensemble]) -> list[Ensemble]:
    """A part that takes the offset back. The others already favour a class with more rows, whose centre is surer."""
    evenness = Projection(torch.zeros(len(ensembles[0].centre), len(ensembles[0].offset)), -ensembles[0].offset)
    return [
        ensemble._replace(
            parts={**ensemble.parts, "evenness": evenness},
            weights={**ensemble.weights, "evenness": PRIOR_WEIGHTS["evenness"]},
        )
        for ensemble in ensembles
    ]


def with_guesses(ensemble: Ensemble, member: Member, task: Classes, means: Tensor, guesses: Tensor) -> Ensemble:
    """Its centroids also learn from unlabelled texts' mean states, which `guesses` shares out among the classes."""
    unlabelled = unit_centred(means, ensemble.centre)
    vectors = torch.cat([unit_centred(member.embedded(member.train.documents).means, ensemble.centre), unlabelled])
    memberships = torch.cat([task.memberships(member.train.targets), guesses])
    # About the middle of all the texts, with each class counted alike, as the labelled rows' centre is at its best.
    middle = (memberships.T @ vectors / memberships.sum(0)[:, None]).mean(0)
    trusted = member.names and ensemble.weights["names"] > 0
    names = unit_centred(member.embedded(member.names).means, ensemble.centre) - middle if trusted else None
    weight = fit_centroids(vectors - middle, memberships, names, len(task.labels)).weight
    centroids = ensemble.parts["centroids"]
    assert isinstance(centroids, Projection)
    # The part's weight was chosen for logits of the spread that it had before.
    before = centroids.logits(unlabelled)
    after = (unlabelled - middle) @ weight
    weight = weight * task.centred(before).std() / task.centred(after).std().clamp(min=NEGLIGIBLE)
    return ensemble._replace(parts={**ensemble.parts, "centroids": Projection(weight, -middle @ weight)})


def _fit_parts(member: Member, task: Task) -> Ensemble:
    """To a member's training rows. The weights are the prior's."""
    assert isinstance(member.readout.head_spec, HybridSpec)
    likelihood = member.likelihood(task)
    texts = member.embedded(member.train.documents)
    centre = texts.means.mean(0)
    # Where the texts are all alike, their unit vectors would be rounding errors.
    varied = (texts.means - centre).norm() > NEGLIGIBLE * texts.means.norm()
    vectors = unit_centred(texts.means, centre) * varied
    names = member.embedded(member.names) if member.names else None
    by_names = fit_names(names.means, vectors) if names else None
    skill = _names_skill(by_names.logits(vectors), task, likelihood.targets) if by_names else 0
    # Misleading names would pull the other parts away from their rows.
    trusted = names if skill >= _LEAST_SKILL else None
    most_ngrams = int(member.readout.head_spec.ngrams)
    if trusted and isinstance(task, MultiLabel):
        ngrams = fit_ngrams_from_names(texts.tokens, trusted.tokens, likelihood, most_ngrams)
    else:
        ngrams = fit_ngrams(texts.tokens, likelihood, pruned_vocabulary(texts.tokens, likelihood, most_ngrams))
    parts: dict[str, Part] = {"mean": fit_mean(vectors, likelihood), "ngrams": ngrams}
    weights = {name: PRIOR_WEIGHTS[name] for name in ("attention", *parts)}
    weights["ngrams"] *= len(ngrams.vocabulary.keys) > 0
    if by_names:
        parts["names"] = by_names
        weights["names"] = PRIOR_WEIGHTS["names"] * skill
    if isinstance(task, Classes):
        classes = len(task.labels)
        name_vectors = unit_centred(trusted.means, centre) if trusted else None
        parts["centroids"] = fit_centroids(vectors, task.memberships(likelihood.targets), name_vectors, classes)
        # To stand out among many classes a logit must be larger.
        weights["centroids"] = PRIOR_WEIGHTS["centroids"] * log2(classes)
    return Ensemble(centre, likelihood.offset, parts, weights)


def _names_skill(logits: Tensor, task: Task, targets: Tensor) -> float:
    return ranking_skill(logits, targets) if isinstance(task, MultiLabel) else skill_score(logits, task, targets)


@torch.no_grad()
def _part_logits(member: Member, ensemble: Ensemble, documents: Sequence[int]) -> Tensor:
    """What the attention and each other part add to the offset: [documents, outputs, parts]."""
    readout = member.readout
    attention = torch.zeros(len(documents), readout.outputs)
    for positions, batch in member.states.batches(documents):
        attention[positions] = readout.head.classify(batch.pool(readout).vector[:, : -readout.outputs]).cpu()
    return torch.stack([attention - ensemble.offset, *ensemble.part_logits(member.embedded(documents)).values()], -1)
