"""The model in the loop: a hybrid head's linear terms without its attention, so that a refit takes a moment.

    logits = W·z + Σ x(g)·V(g) + skill·likeness(z, each class's name) + b

The names' weight starts at 1, and follows how well they alone classify the labelled rows. Each name also counts as
one row of its class, or the fit would rule out a class that has no label yet.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import torch
from torch import Tensor
from torch.nn import functional

from branchfit.fitting.hybrid.linear import Likelihood, solve
from branchfit.fitting.hybrid.ngrams import TfIdf, count_ngrams
from branchfit.fitting.hybrid.parts import name_skill, name_weights
from branchfit.labelling.embedding import Embedded
from branchfit.nn.heads.branching import FEW_CLASSES
from branchfit.nn.terms import LinearTerms, unit_centred
from branchfit.tasks.base import Classes

_STRENGTH, _NGRAM_SCALE = 15, 0.8
_MOST_NGRAMS, _MOST_NGRAM_WEIGHTS = 100_000, 1_000_000
# The names' skill starts as if they had got this many rows right.
_ROWS_OF_TRUST = 5
# Before any label, this makes a class of `multi_label` unlikely unless its name fits the text.
_FIRST_BIAS = -1.5


class Space(NamedTuple):
    """What a sample of the pool says of its texts, with no label."""

    sample: Tensor
    """Their unit vectors."""
    centre: Tensor
    keys: Tensor
    """Of the n-grams that two texts share, sorted."""
    idf: Tensor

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
        return cls(unit_centred(texts.means, centre), centre, keys[kept], idf)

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

    def logits(self, features: Features) -> Tensor:
        return features.vectors @ self.mean_weight + features.ngrams.times(self.ngram_weight) + self.bias

    def install(self, terms: LinearTerms) -> None:
        """A readout with these terms gives the same logits, and splits them over tokens."""
        own = {"mean_weight": self.mean_weight, "ngram_weight": self.ngram_weight, "bias": self.bias}
        space = {"centre": self.space.centre, "keys": self.space.keys, "idf": self.space.idf}
        terms.load_state_dict({"attention_weight": torch.zeros(()), **own, **space})


@dataclass(frozen=True)
class Learner:
    """All that a fit needs beside its rows."""

    task: Classes
    space: Space
    names: Tensor
    """The mean state of each class's name, or of none."""

    def fit(self, texts: Embedded, targets: Tensor) -> Guesser:
        task, space, width = self.task, self.space, len(self.space.centre)
        names, ngram_weight = torch.zeros(width, len(task.labels)), torch.zeros(len(space.keys), len(task.labels))
        if len(self.names):
            names = name_weights(self.names, space.sample)
        if not len(targets):
            return Guesser(task, space, names, ngram_weight, torch.full([len(task.labels)], _FIRST_BIAS))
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
            _STRENGTH * max(1, len(task.labels) / FEW_CLASSES),
        )
        ngram_weight[used] = _NGRAM_SCALE * weights[width:]
        return Guesser(task, space, names + weights[:width], ngram_weight, bias + likelihood.offset)

    def held_out_logits(
        self, texts: Embedded, targets: Tensor, folds: Sequence[Sequence[int]], learned: Sequence[int]
    ) -> Tensor:
        """For the folds' rows, each from a fit to the `learned` rows outside its fold. Other rows get zeros."""
        logits = torch.zeros(len(targets), len(self.task.labels))
        for fold in filter(len, folds):
            rows = sorted(set(learned) - set(fold))
            logits[list(fold)] = self.fit(texts.at(rows), targets[rows]).logits(self.space.features(texts.at(fold)))
        return logits
