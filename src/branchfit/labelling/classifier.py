"""The loop's classifier: a hybrid head without its attention, so that a refit takes a moment.

    logits = offset + 0.75·mean + 0.55·n-grams + trust·names

Held-out rows would cost a fit for each fold, so the weights are the prior's, and the mean takes the attention's too.
The trust starts at 1, and follows how well the names alone classify the labelled rows. Each name also counts as one
row of its class, or the other parts would rule out a class that has no label yet.

Under `multi_label`, a few labels leave every class under one half for most texts, so that threshold alone would guess
"no class". A guess therefore has as many classes as the median labelled row that has any. The texts that are least
likely to have a class get none, in the share that the labelled rows have none.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple, Self

import torch
from torch import Tensor
from torch.nn import functional

from branchfit.fitting.parts.linear import ITERATIONS, Likelihood
from branchfit.fitting.parts.mean import fit_mean
from branchfit.fitting.parts.names import fit_names, skill_score
from branchfit.fitting.parts.ngrams import Vocabulary, fit_ngrams
from branchfit.fitting.parts.weighing import PRIOR_WEIGHTS, Embedded, Ensemble, Part
from branchfit.nn.terms import unit_centred
from branchfit.tasks.base import Classes
from branchfit.tasks.cell import Cell
from branchfit.tasks.multi_label import MultiLabel

# The texts of the pool among which a guess's certainty is ranked.
REFERENCE_TEXTS = 500
# It bounds the time of a fit with many classes.
MAX_NGRAM_WEIGHTS = 1_000_000
# A person is waiting, and the iterations that the solver needs grow only with the root of the rows.
MIN_ITERATIONS = 15
# The trust in the names starts as if they had got this many rows right.
ROWS_OF_TRUST = 5
# Before any label, a class of `multi_label` is unlikely unless its name fits the text, and the more so among many.
FIRST_BIAS = -0.5


class FeatureSpace(NamedTuple):
    """What a sample of the pool says of its texts, with no label."""

    sample: Embedded
    centre: Tensor
    vocabulary: Vocabulary

    @classmethod
    def of(cls, sample: Embedded) -> Self:
        return cls(sample, sample.means.mean(0), Vocabulary.of(sample.tokens, min_texts=2))


class LoopClassifier(NamedTuple):
    task: Classes
    ensemble: Ensemble
    usual_classes: int = 1
    """Under `multi_label`, how many of a text's likeliest classes are guessed though they are under one half."""
    least_logit: float = -torch.inf
    """What each of those needs."""

    def logits(self, texts: Embedded) -> Tensor:
        return self.ensemble.logits(texts)

    def decide(self, logits: Tensor) -> list[Cell]:
        if not isinstance(self.task, MultiLabel):
            return self.task.decide(logits)
        likeliest = logits.topk(self.usual_classes)
        is_usual = torch.zeros_like(logits, dtype=torch.bool)
        is_usual.scatter_(1, likeliest.indices, likeliest.values > self.least_logit)
        return list(self.task.decide(logits.masked_fill(is_usual, torch.inf)))

    def matched_to(self, targets: Tensor, pool: Embedded) -> Self:
        """Guessing as many classes as these rows of `multi_label` have, and none as often."""
        counts = targets.sum(1)
        if not counts.any():
            return self._replace(least_logit=torch.inf)
        matched = self._replace(usual_classes=int(counts[counts > 0].median()))
        if counts.all():
            return matched
        highest = self.logits(pool.at(range(len(pool.tokens))[:REFERENCE_TEXTS])).amax(1)
        return matched._replace(least_logit=float(highest.quantile((counts == 0).float().mean())))


class Learner:
    """All that a fit needs beside its rows. Threads may share it."""

    def __init__(self, task: Classes, space: FeatureSpace, names: Embedded) -> None:
        """`names` has a text for each class, or none."""
        self.task = task
        self.space = space
        self._names = names
        self._vocabulary = space.vocabulary.top(-space.vocabulary.idf, MAX_NGRAM_WEIGHTS // len(task.labels))
        pool = unit_centred(space.sample.means, space.centre)
        self._names_part = fit_names(names.means, pool) if names.tokens else None

    def fit(self, texts: Embedded, targets: Tensor, most_iterations: int = ITERATIONS) -> LoopClassifier:
        task = self.task
        parts: dict[str, Part] = {"names": self._names_part} if self._names_part else {}
        if not len(targets):
            offset = torch.full([len(task.labels)], FIRST_BIAS - math.log(len(task.labels)))
            return LoopClassifier(task, Ensemble(self.space.centre, offset, parts, {"names": 1}))
        weights = {"mean": PRIOR_WEIGHTS["mean"] + PRIOR_WEIGHTS["attention"], "ngrams": PRIOR_WEIGHTS["ngrams"]}
        vectors = unit_centred(texts.means, self.space.centre)
        likelihood = Likelihood.of(task, targets)
        if self._names_part:
            skill = skill_score(self._names_part.logits(vectors), task, targets)
            weights["names"] = (len(targets) * skill + ROWS_OF_TRUST) / (len(targets) + ROWS_OF_TRUST)
            unit_names = functional.normalize(self._names.means)
            vectors = torch.cat([vectors, unit_centred(unit_names, unit_names.mean(0))])
            name_targets = task.targets([task.cell({"label": [name]}) or name for name in task.labels])
            likelihood = Likelihood.of(task, torch.cat([targets, name_targets]))
        iterations = min(max(MIN_ITERATIONS, math.isqrt(len(targets))), most_iterations)
        parts["mean"] = fit_mean(vectors, likelihood, iterations)
        parts["ngrams"] = fit_ngrams([*texts.tokens, *self._names.tokens], likelihood, self._vocabulary, iterations)
        classifier = LoopClassifier(task, Ensemble(self.space.centre, likelihood.offset, parts, weights))
        return classifier.matched_to(targets, self.space.sample) if isinstance(task, MultiLabel) else classifier

    def held_out(
        self,
        texts: Embedded,
        targets: Tensor,
        folds: Sequence[Sequence[int]],
        learned: Sequence[int],
        most_iterations: int = ITERATIONS,
    ) -> tuple[Tensor, dict[int, Cell]]:
        """The folds' logits and guesses by row, each from a fit to the `learned` rows outside its fold."""
        logits = torch.zeros(len(targets), len(self.task.labels))
        guesses: dict[int, Cell] = {}
        for fold in filter(len, folds):
            rows = sorted(set(learned) - set(fold))
            classifier = self.fit(texts.at(rows), targets[rows], most_iterations)
            logits[list(fold)] = classifier.logits(texts.at(fold))
            guesses.update(zip(fold, classifier.decide(logits[list(fold)]), strict=True))
        return logits, guesses
