"""Linear classifiers in which all classes share one linear system, so that a thousand cost little more than ten.

ridge, in the dual:    α = (XXᵀ + λ diag(1 / weights))⁻¹ Y        scores = x Xᵀα
discriminant:          W = (S + λI)⁻¹ Mᵀ                          scores = xW − ½ diag(MW)

M holds the classes' means, and S is the scatter around them.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from scipy import linalg, sparse
from sklearn.linear_model import Ridge

Predict = Callable[[Any], Any]
"""From features to scores."""

# Past this many rows, XXᵀ is too large to hold and to factor.
_MOST_ROWS_TO_FACTOR = 6000
_ITERATIONS = 20
_COMMON_FEATURES = 1000
# Bounds the memory of the weights, which are [features, outputs].
_OUTPUTS_AT_ONCE = 64


def ridge(features: Any, targets: Any, weights: Any, penalty: float) -> Predict:
    """`targets` are [rows, outputs], and `weights` are the rows'."""
    if not sparse.issparse(features):
        predict: Predict = Ridge(alpha=penalty).fit(features, targets, weights).predict
        return predict
    mean, diagonal = np.average(targets, 0, weights).astype(np.float32), (penalty / weights).astype(np.float32)
    blocks = [slice(start, start + _OUTPUTS_AT_ONCE) for start in range(0, len(mean), _OUTPUTS_AT_ONCE)]
    if len(targets) <= _MOST_ROWS_TO_FACTOR:
        system = _gram(features)
        system[np.diag_indices_from(system)] += diagonal
        dual = linalg.cho_solve(linalg.cho_factor(system, overwrite_a=True), targets - mean)
    else:
        dual = np.hstack([_conjugate_gradients(features, diagonal, targets[:, at] - mean[at]) for at in blocks])
    return lambda rows: np.hstack([rows @ (features.T @ dual[:, at]) for at in blocks]) + mean


def _gram(features: Any) -> Any:
    """XXᵀ. The few features that most rows have are nearly all of the work, which a dense product does faster."""
    order = np.argsort(-features.getnnz(0))
    common, rare = features[:, order[:_COMMON_FEATURES]].toarray(), features[:, order[_COMMON_FEATURES:]]
    return common @ common.T + (rare @ rare.T).toarray()


def _conjugate_gradients(features: Any, diagonal: Any, targets: Any) -> Any:
    """For all columns at once. SciPy's takes one at a time, and reads the features anew for each."""
    dual, residual, direction = np.zeros_like(targets), targets, targets
    size = np.square(residual).sum(0)
    for _ in range(_ITERATIONS):
        image = features @ (features.T @ direction) + diagonal[:, None] * direction
        step = size / ((direction * image).sum(0) + 1e-30)
        dual, residual = dual + step * direction, residual - step * image
        before, size = size, np.square(residual).sum(0)
        direction = residual + size / (before + 1e-30) * direction
    return dual


def discriminant(features: Any, members: Any, weights: Any, penalty: float) -> Predict:
    """Of dense features, where ridge lets classes mask each other. `members` is one-hot, with a row in every class."""
    means = members.T @ features / members.sum(0)[:, None]
    spread = features - means[members.argmax(1)]
    scatter = (spread.T @ spread).astype(float) + penalty * np.eye(features.shape[1])
    directions = (len(features) * linalg.solve(scatter, means.T, assume_a="pos")).astype(np.float32)
    bias = np.log(weights @ members) - (means.T * directions).sum(0) / 2
    # Centred across the classes, as logistic regression's are, so that the best score is never negative.
    return lambda rows: rows @ (directions - directions.mean(1, keepdims=True)) + (bias - bias.mean())
