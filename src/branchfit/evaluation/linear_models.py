"""The baselines' linear model for each task. `C` is the inverse of the penalty, as in scikit-learn.

Logistic regression's cost grows with the classes. Where they are many, least squares stands in, in which they all share
one linear system.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from scipy import linalg
from scipy.sparse import issparse
from scipy.special import logit
from sklearn.kernel_ridge import KernelRidge
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.utils import gen_batches

from branchfit.tasks.base import Task

Predict = Callable[[Any], Any]
"""From features to logits."""

_MOST_CLASSES_FOR_LOGISTIC = 100
# Past this many rows, the matrix of their pairs is too large to hold and to factor.
_MOST_ROWS_FOR_KERNEL = 10_000
# These bound a model's weights, one for each feature and class: for logistic regression's time, and ridge's memory.
_MOST_LOGISTIC_WEIGHTS = 2_000_000
_MOST_RIDGE_WEIGHTS = 200_000_000
_MOST_FEATURES = 200_000
# Brings least squares' scores, which run from 0 to 1, near the scale of logits, where a calibration looks first.
_SCORES_TO_LOGITS = 15
# The logit of a class that no training row has.
_ABSENT = -10.0


def most_features(task: Task, n_rows: int) -> int:
    if not _has_many_classes(task):
        return min(_MOST_FEATURES, _MOST_LOGISTIC_WEIGHTS // len(task.labels))
    if n_rows > _MOST_ROWS_FOR_KERNEL:
        return min(_MOST_FEATURES, _MOST_RIDGE_WEIGHTS // len(task.labels))
    return _MOST_FEATURES


def _has_many_classes(task: Task) -> bool:
    return len(task.labels) > _MOST_CLASSES_FOR_LOGISTIC


def _single_label(features: Any, targets: Any, task: Any, C: float) -> Predict:
    weights = task.weights.numpy()[targets]
    present = np.unique(targets)
    if _has_many_classes(task):
        members = (targets[:, None] == present).astype(np.float32)
        scores = (_ridge if issparse(features) else _discriminant)(features, members, weights, C)
    elif len(present) > 2:
        # On n-grams, Newton's method reaches the same optimum in a fifth of the time.
        solver = "newton-cg" if issparse(features) else "lbfgs"
        scores = LogisticRegression(C=C, solver=solver).fit(features, targets, weights).decision_function
    else:
        last = _binary(features, targets == present[-1], weights, C)

        def scores(rows: Any) -> Any:
            return np.outer(last(rows), [-0.5, 0.5])[:, -len(present) :]

    def predict(rows: Any) -> Any:
        logits = np.full((rows.shape[0], len(task.labels)), _ABSENT)
        logits[:, present] = scores(rows)
        return logits

    return predict


def _multi_label(features: Any, targets: Any, task: Any, C: float) -> Predict:
    if _has_many_classes(task):
        scores = _ridge(features, targets.astype(np.float32), np.ones(len(targets), np.float32), C)
        offset = task.weights.log().numpy() + logit((targets.sum() + 0.5) / (targets.size + 1))
        return lambda rows: scores(rows) + offset
    models = [
        _binary(features, truth, np.where(truth, weight, 1), C)
        for truth, weight in zip(targets.T, task.weights.tolist(), strict=True)
    ]
    return lambda rows: np.stack([model(rows) for model in models], 1)


def _regression(features: Any, targets: Any, task: Any, C: float) -> Predict:
    model = Ridge(alpha=3 / C).fit(features, targets)
    return lambda rows: model.predict(rows)[:, None]


MODELS = {"single_label": _single_label, "multi_label": _multi_label, "regression": _regression}


def _binary(features: Any, truth: Any, weights: Any, C: float) -> Predict:
    if truth.all() or not truth.any():
        return lambda rows: np.full(rows.shape[0], -_ABSENT if truth.any() else _ABSENT)
    # The dual problem is the small one: there are far more n-grams than rows.
    model = LogisticRegression(C=C, solver="liblinear", dual=True, intercept_scaling=3, tol=0.01, random_state=0)
    predict: Predict = model.fit(features, truth, weights).decision_function
    return predict


def _ridge(features: Any, members: Any, weights: Any, C: float) -> Predict:
    if not issparse(features):
        model = Ridge(alpha=3 / C)
    elif len(members) <= _MOST_ROWS_FOR_KERNEL:
        model = KernelRidge(alpha=3 / C)
    else:
        model = Ridge(alpha=3 / C, solver="lsqr", max_iter=20, tol=0.01, fit_intercept=False)
    shares = np.average(members, 0, weights)
    model.fit(features, members - shares, weights)

    def predict(rows: Any) -> Any:
        # In batches, since a kernel pairs each of these rows with every training row.
        scores = np.concatenate([model.predict(rows[batch]) for batch in gen_batches(rows.shape[0], 2000)])
        return _SCORES_TO_LOGITS * (scores.reshape(len(scores), -1) + shares)

    return predict


def _discriminant(features: Any, members: Any, weights: Any, C: float) -> Predict:
    """Linear discriminant analysis, for dense features, where ridge lets classes mask each other.

    W = (S + λI)⁻¹ Mᵀ and scores = xW − ½ diag(MW), where M holds the classes' means and S is the scatter around them.
    scikit-learn's estimates a covariance for each class, which takes about twenty times as long.
    """
    means = members.T @ features / members.sum(0)[:, None]
    spread = features - means[members.argmax(1)]
    scatter = (spread.T @ spread).astype(float) + 10 / C * np.eye(features.shape[1])
    directions = (len(features) * linalg.solve(scatter, means.T, assume_a="pos")).astype(np.float32)
    bias = np.log(weights @ members) - (means.T * directions).sum(0) / 2
    # Centred across the classes, as logistic regression's are, so that the best score is never negative.
    return lambda rows: rows @ (directions - directions.mean(1, keepdims=True)) + (bias - bias.mean())
