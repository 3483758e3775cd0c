"""Baselines: linear models on TF-IDF or on mean states, with the head's task and class weights.

Cross-validation on the training rows chooses the features and the penalty, and fits the calibration
and the threshold.
"""

import threading
import warnings
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from statistics import fmean, median_low
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.preprocessing import StandardScaler
from threadpoolctl import threadpool_limits
from torch import Tensor

from branchfit.data.head_plan import HeadPlan
from branchfit.data.repeats import members, repeat_groups
from branchfit.data.splits import folds
from branchfit.evaluation.linear_models import MODELS, most_features
from branchfit.tasks.base import Affine, Metrics, Task
from branchfit.text.tokenizer import Document

_TUNING_ROWS = 3000
_MOST_CHARACTERS_FOR_BOTH = 1_000_000
_WORDS = {"ngram_range": (1, 2), "token_pattern": r"\w+|[^\w\s]"}
_CHARACTERS = {"ngram_range": (1, 5), "analyzer": "char_wb"}
# liblinear's random generator, the filter of warnings and BLAS's threads each belong to the whole process.
_ONE_AT_A_TIME = threading.Lock()
CURVE = {"quarter": 4, "half": 2, "all": 1}
"""Into how many parts each point of a learning curve cuts the rows."""

Indices = NDArray[np.int64]
Features = dict[str, Any]
"""A matrix for each split."""


class _Candidate(NamedTuple):
    merit: float
    score: float
    """The first headline score."""
    features: Features
    C: float
    calibration: Affine
    task: Task
    """With its own threshold."""
    unseen: Tensor
    """Calibrated logits of the training rows, each from a model that did not see it."""


class Fitted(NamedTuple):
    task: Task
    """With the baseline's own threshold."""
    logits: dict[str, Tensor]
    """Calibrated, by split. There are none if the texts are all alike."""
    curve: Metrics
    """The first headline score, at each point of `CURVE`, and the distinct rows of the median class."""


class Baseline(ABC):
    Cs: tuple[float, ...]
    """The inverse penalties to try. The first wins a tie."""

    @abstractmethod
    def _choices(self, plan: HeadPlan, splits: Sequence[str]) -> list[Features]:
        """The kinds of features to choose among. Each row has about unit length."""

    def fit(self, plan: HeadPlan, splits: Sequence[str], curve: bool = False) -> Fitted:
        parts = _tuning_folds(plan)
        # Under cross-validation, the validation rows are the training rows, and are scored by the folds.
        splits = [split for split in splits if not (plan.folds and split == "validation")]
        choices = self._choices(plan, splits) if parts else []
        if not choices:
            return Fitted(plan.task.untuned(), {}, {})
        # These small problems run slower on several threads.
        with _ONE_AT_A_TIME, warnings.catch_warnings(action="ignore"), threadpool_limits(1):
            candidates = (_tried(plan, parts, features, C) for features in choices for C in self.Cs)
            best = max(candidates, key=lambda candidate: candidate.merit)
            fit, (scale, shift) = MODELS[plan.task.kind], best.calibration
            logits = {}
            if splits:
                predict = fit(best.features["train"], plan.targets["train"].numpy(), best.task, best.C)
                logits = {at: torch.tensor(predict(best.features[at])).float() * scale + shift for at in splits}
            points = _learning_curve(plan, parts, best) if curve else {}
        return Fitted(best.task, ({"validation": best.unseen} if plan.folds else {}) | logits, points)


def _learning_curve(plan: HeadPlan, parts: list[Indices], best: _Candidate) -> Metrics:
    """Out-of-fold scores from shares of each fold's training rows, each the mean over disjoint draws."""
    groups = np.array(repeat_groups(plan.rows["train"].documents))
    points = {}
    for name, cuts in CURVE.items():
        shares = (partial(_share, plan, groups, slice(cut, None, cuts)) for cut in range(cuts))
        tries = (_tried(plan, parts, best.features, best.C, share) for share in shares)
        points[name] = fmean(candidate.score for candidate in tries) if cuts > 1 else best.score
    cells = dict(zip(groups, plan.rows["train"].cells, strict=True)).values()
    class_rows = Counter(label for cell in cells for label in plan.task.classes(cell))
    if class_rows:
        points["class_rows"] = median_low(class_rows.values())
    return points


def _share(plan: HeadPlan, groups: Indices, share: slice, rows: Indices) -> Indices:
    """Of whole groups, since half the copies of every text would teach as much as all of them."""
    repeats = [rows[positions] for positions in members(groups[rows])]
    if share.step > len(repeats):
        return rows
    # In the order of the classes, so that every share has each of them.
    strata = plan.task.strata([plan.rows["train"].cells[group[0]] for group in repeats])
    return np.concatenate([repeats[position] for position in np.argsort(strata, kind="stable")[share]])


def _tuning_folds(plan: HeadPlan) -> list[Indices]:
    if plan.folds:
        return list(map(np.array, plan.folds))
    train = plan.rows["train"]
    rows = np.random.default_rng(0).permutation(len(train))[:_TUNING_ROWS]
    strata = plan.task.strata([train.cells[row] for row in rows])
    return [rows[part] for part in folds([train.documents[row] for row in rows], strata, 3, 0)]


def _tried(
    plan: HeadPlan,
    parts: list[Indices],
    features: Features,
    C: float,
    share: Callable[[Indices], Indices] | None = None,
) -> _Candidate:
    task, targets, rows = plan.task.untuned(), plan.targets["train"], np.concatenate(parts)
    unseen = torch.zeros(len(targets), len(task.labels))
    for held in parts:
        rest = np.setdiff1d(rows, held)
        if share:
            rest = share(rest)
        predict = MODELS[plan.task.kind](features["train"][rest], targets[rest].numpy(), task, C)
        unseen[held] = torch.tensor(predict(features["train"][held]), dtype=torch.float32)
    scale, shift = task.calibration(unseen[rows], targets[rows])
    unseen = unseen * scale + shift
    tuned = task.tuned(unseen[rows], targets[rows])
    scores = tuned.metrics(unseen[rows], targets[rows])
    merit = fmean(scores.get(name, 0) for name in (task.headline if task.rates else task.contested))
    return _Candidate(merit, scores.get(task.headline[0], 0), features, C, (scale, shift), tuned, unseen)


class MeanPool(Baseline):
    Cs = (10, 3, 30, 1, 100, 0.3)

    def __init__(self, means: Callable[[Sequence[int]], Tensor]) -> None:
        """`means` gives the mean state of each of the run's documents."""
        self._means = means

    def _choices(self, plan: HeadPlan, splits: Sequence[str]) -> list[Features]:
        means = {split: self._means(plan.documents[split]).numpy() for split in {"train", *splits}}
        scaler = StandardScaler().fit(means["train"])
        return [{split: scaler.transform(own) / own.shape[1] ** 0.5 for split, own in means.items()}]


class Tfidf(Baseline):
    Cs = (10, 1, 100)

    def __init__(self) -> None:
        self._key: object = None
        self._features: list[Features] = []

    def _choices(self, plan: HeadPlan, splits: Sequence[str]) -> list[Features]:
        """The next head reuses them if it has the same rows."""
        most = most_features(plan.task, len(plan.rows["train"]))
        if self._key != (key := (plan.documents, most)):
            self._key, self._features = key, []
            texts = _joined(plan.rows["train"].documents)
            for options in _feature_options(texts):
                vectorizer = TfidfVectorizer(sublinear_tf=True, max_features=most, dtype=np.float32, **options)
                train = vectorizer.fit_transform(texts)
                others = {split: vectorizer.transform(_joined(plan.rows[split].documents)) for split in splits}
                self._features.append({"train": train, **others})
        return self._features


def _joined(documents: Sequence[Document]) -> list[str]:
    return ["\n".join(document) for document in documents]


def _feature_options(texts: list[str]) -> Iterator[dict[str, Any]]:
    """Character n-grams are slow on much text, but a script without spaces has no words to count."""
    characters = sum(map(len, texts))
    if not any(map(str.strip, texts)):
        return
    # In running text, n-grams that only one row has are most of the features, and only noise.
    spaces = sum(text.count(" ") for text in texts)
    words = _WORDS | {"min_df": 2 if len(texts) >= 200 and spaces > 20 * len(texts) else 1}
    if characters <= _MOST_CHARACTERS_FOR_BOTH:
        yield from (words, _CHARACTERS)
    else:
        yield words if characters < 15 * spaces else _CHARACTERS
