"""The model in the loop: a hybrid head's linear terms without its attention, so that a refit takes a moment.

    logits = W·z + Σ x(g)·V(g) + skill·likeness(z, each class's name) + b

The names' weight starts at 1, and follows how well they alone classify the labelled rows. Each name also counts as
one row of its class, or the fit would rule out a class that has no label yet.

Under `multi_label`, a few labels leave every class under one half for most texts, so that threshold alone would guess
"no class". A guess therefore has as many classes as the median labelled row that has any. The texts that are least
likely to have a class get none, in the share that the labelled rows have none.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import torch
from torch import Tensor
from torch.nn import functional

from branchfit.fitting.parts.hybrid import name_skill, name_weights
from branchfit.fitting.parts.linear import Likelihood, solve
from branchfit.fitting.parts.ngrams import TfIdf, count_ngrams
from branchfit.labelling.embedding import Embedded
from branchfit.nn.heads.branching import FEW_CLASSES
from branchfit.nn.terms import LinearTerms, unit_centred
from branchfit.tasks.base import Classes
from branchfit.tasks.cell import Cell
from branchfit.tasks.multi_label import MultiLabel

_NGRAM_SCALE = 0.8
_INVERSE_REGULARISATION = 15
# Each class of `multi_label` is a problem of its own with few rows for it, so the penalty does not ease with more.
_MULTI_LABEL_INVERSE_REGULARISATION = 5
_REFERENCE_TEXTS = 500
_MOST_NGRAMS, _MOST_NGRAM_WEIGHTS = 100_000, 1_000_000
# The names' skill starts as if they had got this many rows right.
_ROWS_OF_TRUST = 5
# Before any label, a class of `multi_label` is unlikely unless its name fits the text, and the more so among many.
_FIRST_BIAS = -0.5


class Space(NamedTuple):
    """What a sample of the pool says of its texts, with no label."""

    sample: Tensor
    """Their unit vectors."""
    centre: Tensor
    keys: Tensor
    """Of the n-grams that two texts share, sorted."""
    idf: Tensor
    reference: "Features"
    """Of the sample's first texts, among which a guess's certainty is ranked."""

    @classmethod
    def of(cls, texts: Embedded) -> Self:
        counts, centre = count_ngrams(texts.tokens), texts.means.mean(0)
        keys, texts_with = counts.keys.unique(return_counts=True)
        kept = (
            texts_with.argsort(descending=True, stable=True)[: min(int((texts_with > 1).sum()), _MOST_NGRAMS)]
            .sort()
            .values
        )
        idf = (1 + ((1 + counts.texts) / (1 + texts_with[kept])).log()).half().float()
        sample = unit_centred(texts.means, centre)
        ngrams = TfIdf(count_ngrams(texts.tokens[:_REFERENCE_TEXTS]), keys[kept], idf)
        return cls(sample, centre, keys[kept], idf, Features(sample[:_REFERENCE_TEXTS], ngrams))

    def features(self, texts: Embedded) -> "Features":
        return Features(unit_centred(texts.means, self.centre), TfIdf(count_ngrams(texts.tokens), self.keys, self.idf))


class Features(NamedTuple):
    vectors: Tensor
    ngrams: TfIdf


@dataclass(frozen=True)
class Guesser:
    task: Classes
    space: Space
    mean_weight: Tensor
    ngram_weight: Tensor
    bias: Tensor
    usual_classes: int = 1
    """Under `multi_label`, how many of a text's likeliest classes are guessed though they are under one half."""
    least_logit: float = -torch.inf
    """What each of those needs."""

    def logits(self, features: Features) -> Tensor:
        return features.vectors @ self.mean_weight + features.ngrams.times(self.ngram_weight) + self.bias

    def decide(self, logits: Tensor) -> list[Cell]:
        if not isinstance(self.task, MultiLabel):
            return self.task.decide(logits)
        likeliest = logits.topk(self.usual_classes)
        is_usual = torch.zeros_like(logits, dtype=torch.bool)
        is_usual.scatter_(1, likeliest.indices, likeliest.values > self.least_logit)
        return list(self.task.decide(logits.masked_fill(is_usual, torch.inf)))

    def matched_to(self, targets: Tensor) -> Self:
        """Guessing as many classes as these rows of `multi_label` have, and none as often."""
        counts = targets.sum(1)
        if not counts.any():
            return replace(self, least_logit=torch.inf)
        matched = replace(self, usual_classes=int(counts[counts > 0].median()))
        if counts.all():
            return matched
        highest = self.logits(self.space.reference).amax(1)
        return replace(matched, least_logit=float(highest.quantile((counts == 0).float().mean())))

    def install(self, terms: LinearTerms) -> None:
        """A readout with these terms gives the same logits, and splits them over tokens."""
        own = {"mean_weight": self.mean_weight, "ngram_weight": self.ngram_weight, "bias": self.bias}
        space = {"centre": self.space.centre, "keys": self.space.keys, "idf": self.space.idf}
        terms.load_state_dict({"attention_weight": torch.zeros(()), **own, **space})


class HeldOut(NamedTuple):
    logits: Tensor
    guesses: dict[int, Cell]
    """By row."""


@dataclass(frozen=True)
class Learner:
    """All that a fit needs beside its rows."""

    task: Classes
    space: Space
    names: Tensor
    """The mean state of each class's name, or of none."""

    @property
    def _inverse_regularisation(self) -> float:
        if isinstance(self.task, MultiLabel):
            return _MULTI_LABEL_INVERSE_REGULARISATION
        return _INVERSE_REGULARISATION * max(1, len(self.task.labels) / FEW_CLASSES)

    def fit(self, texts: Embedded, targets: Tensor) -> Guesser:
        guesser = self._solve(texts, targets)
        return guesser.matched_to(targets) if isinstance(self.task, MultiLabel) and len(targets) else guesser

    def _solve(self, texts: Embedded, targets: Tensor) -> Guesser:
        task, space, width = self.task, self.space, len(self.space.centre)
        names, ngram_weight = torch.zeros(width, len(task.labels)), torch.zeros(len(space.keys), len(task.labels))
        if len(self.names):
            names = name_weights(self.names, space.sample)
        if not len(targets):
            bias = torch.full([len(task.labels)], _FIRST_BIAS - math.log(len(task.labels)))
            return Guesser(task, space, names, ngram_weight, bias)
        vectors, ngrams = space.features(texts)
        skill = name_skill(vectors @ names, task.memberships(targets)[:, : len(task.labels)] > 0)
        names *= (len(targets) * skill + _ROWS_OF_TRUST) / (len(targets) + _ROWS_OF_TRUST)
        used, ngrams = ngrams.narrowed(_MOST_NGRAM_WEIGHTS // len(task.labels))
        prior, named = vectors @ names, functional.normalize(self.names)
        if len(named):
            vectors = torch.cat([vectors, functional.normalize(named - named.mean(0))])
            targets = torch.cat([targets, task.targets([task.cell({"label": [name]}) or name for name in task.labels])])
        likelihood = Likelihood.plain(task, targets)
        weights, bias = solve(
            lambda own: (
                vectors @ own[:width]
                + functional.pad(prior + _NGRAM_SCALE * ngrams.times(own[width:]), (0, 0, 0, len(named)))
            ),
            width + len(used),
            likelihood,
            self._inverse_regularisation,
        )
        ngram_weight[used] = _NGRAM_SCALE * weights[width:]
        return Guesser(task, space, names + weights[:width], ngram_weight, bias + likelihood.offset)

    def held_out(
        self, texts: Embedded, targets: Tensor, folds: Sequence[Sequence[int]], learned: Sequence[int]
    ) -> HeldOut:
        """For the folds' rows, each from a fit to the `learned` rows outside its fold. Other rows' logits are zeros."""
        logits = torch.zeros(len(targets), len(self.task.labels))
        guesses: dict[int, Cell] = {}
        for fold in filter(len, folds):
            rows = sorted(set(learned) - set(fold))
            guesser = self.fit(texts.at(rows), targets[rows])
            logits[list(fold)] = guesser.logits(self.space.features(texts.at(fold)))
            guesses.update(zip(fold, guesser.decide(logits[list(fold)]), strict=True))
        return HeldOut(logits, guesses)
