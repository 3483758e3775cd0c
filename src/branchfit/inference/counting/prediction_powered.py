"""Shares from a random sample of checked rows, by prediction-powered inference (Angelopoulos et al., 2023).

    total = Σ labels of the labelled rows + Σ λp of the others + their number × the sample's mean of (y − λp)

The last term removes the model's bias, so the estimate holds however poor the model is. λ is the slope of the labels y
on the predictions p, and is 0 for a useless model. The target is the file's own share, so only its unlabelled rows are
in doubt.

A normal interval fails where the sample has few errors, as for a rare class or a small group. So each bound adds half
an error that would move it outwards, as Jeffreys' interval does, and allows for the errors' skew.
"""

from typing import NamedTuple

import numpy as np
from scipy.special import ndtri

from branchfit.inference.counting.tally import Estimate, Floats, Method, Positions, Tally

_UNSEEN_ERRORS = 0.5
# A class's slope is drawn to that of all classes, and that one to 1, as if by so many rows that surely have the class.
_PRIOR_ROWS = 2
_STEEPEST_SLOPE = 2
# A group's share, but never its interval, leans on the file's mean error until it has about this many checked rows.
_ROWS_TO_STAND_ALONE = 10
# Wilson and Hilferty's approximation of a skewed distribution holds up to here.
_MOST_SKEW = 3
_RISK = 0.05
# Where the bounds are approximate, a tenth of the risk is kept in hand.
_USABLE_RISK = 0.045
_RISK_TOWARDS_MODEL = 0.04
# The saved head's mean probability differs from its folds' by an error that no out-of-fold row shows. Its variance is
# taken as this multiple of the sample's own.
_FOLD_GAP = 0.5
# Heavier rows than this quantile's are too few to matter.
_HEAVY_QUANTILE = 0.99


class _Unlabelled(NamedTuple):
    rows: int
    total: Floats
    """Of their predictions."""
    squares: Floats
    spread: float
    """The sum of the squares of each text's copies. It is `rows` unless repeats were drawn as one."""
    weight: float
    """Their mean, as a multiple of the sample's."""
    heavy: float
    """Likewise, that of the most repeated of them, where an unseen error would do most harm."""


class _Error(NamedTuple):
    size: Floats
    rows: Floats
    """The unlabelled ones that could have it."""
    total: Floats
    """If they all had it."""


class PredictionPowered:
    def __init__(
        self,
        tally: Tally,
        sample: Positions,
        trusts_model: bool = True,
        out_of_fold: float = 0,
        weights: Floats | None = None,
    ) -> None:
        """`out_of_fold` is the share of the sample that folds predict, beyond that share of the other rows.

        If texts were drawn and not rows, `weights` has for each row how much it would count in the sample.
        """
        self._tally = tally
        self._by_text = weights is not None
        self._weights = np.ones(len(tally)) if weights is None else weights
        self._method: Method = "checked_and_model" if trusts_model else "checked"
        self._in_sample = tally.mask(sample)
        self._inflation = 1 + _FOLD_GAP * out_of_fold**2
        # A model that has learned the sample agrees with it, and so is no second opinion.
        self._has_anchor = trusts_model and tally.has_classes and not out_of_fold
        truth = tally.truth_of(sample).astype(float)
        predicted = tally.predictions(sample)
        self._slopes = self._fit_slopes(predicted, truth) if trusts_model else np.zeros(truth.shape[1])
        residuals = truth - self._slopes * predicted
        self._mean_residual = np.average(residuals, 0, self._weights[sample])
        self._limits = (0.0, 1.0)
        if not tally.has_classes:
            reach = 2 * tally.spread / np.sqrt(len(sample))
            self._limits = (
                min(tally.truth.min() - reach, tally.predicted.min()),
                max(tally.truth.max() + reach, tally.predicted.max()),
            )
            self._farthest = (
                np.minimum(residuals.min(0), self._mean_residual - reach),
                np.maximum(residuals.max(0), self._mean_residual + reach),
            )

    def _fit_slopes(self, predicted: Floats, truth: Floats) -> Floats:
        centred = predicted - predicted.mean(0)
        products = (centred * truth).sum(0)
        squares = (centred**2).sum(0)
        prior = _PRIOR_ROWS * self._tally.spread**2
        common = (products.sum() + prior) / (squares.sum() + prior)
        slopes: Floats = np.clip((products + prior * common) / (squares + prior), 0, _STEEPEST_SLOPE)
        return slopes

    def estimate(self, rows: Positions, plain: bool = False) -> Estimate:
        """If `plain`, the share leans on no other rows, and each side of the interval takes half of the risk."""
        tally = self._tally
        sample = rows[self._in_sample[rows]]
        known = tally.known_total(rows)
        usual_weight = float(self._weights[sample].mean()) if len(sample) else 1
        weights = self._weights[sample] / usual_weight
        rest = self._unlabelled(rows[~tally.is_labelled[rows]], usual_weight)
        predicted = tally.predictions(sample)
        residuals = tally.truth_of(sample) - self._slopes * predicted
        least, most = (known + rest.rows * limit for limit in self._limits)
        base = known + self._slopes * rest.total

        borrowed = 0 if plain and len(sample) else _ROWS_TO_STAND_ALONE
        total = base + rest.rows * (weights @ residuals + borrowed * self._mean_residual) / (len(sample) + borrowed)
        total = np.clip(total, least, most)
        if tally.kind == "single_label" and (total - known).any():
            total = known + rest.rows * (total - known) / (total - known).sum()

        low, high = least, most
        if len(sample):
            anchor = (rest.total + predicted.sum(0) + known - tally.truth_of(sample).sum(0)) - base
            chosen = anchor if self._has_anchor and not plain else None
            false_alarm, miss = self._unseen_errors(rest)
            low = base - self._upper_bound(-residuals, weights, false_alarm, rest, None if chosen is None else -chosen)
            high = base + self._upper_bound(residuals, weights, miss, rest, chosen)
        if tally.has_classes:
            # The true total is a whole number of rows.
            low, high = low.round(), high.round()
        low = np.clip(low, least, most)
        high = np.clip(high, least, most)
        return Estimate(
            np.clip(total, low, high) / len(rows),
            low / len(rows),
            high / len(rows),
            len(rows),
            len(sample),
            self._method,
        )

    def unsampled(self, rows: Positions) -> Estimate:
        """Of unlabelled rows that the sample does not speak for: the model's guess, and any value as the bounds."""
        share = self._unlabelled(rows, 1).total / len(rows)
        low, high = (np.full_like(share, limit) for limit in self._limits)
        return Estimate(share, low, high, len(rows), 0, self._method)

    def _unlabelled(self, rows: Positions, usual_weight: float) -> _Unlabelled:
        tally = self._tally
        total = np.zeros(len(tally.labels))
        squares = np.zeros(len(tally.labels))
        for block in tally.blocks(rows):
            predicted = tally.predictions(block)
            total += predicted.sum(0)
            squares += (predicted**2).sum(0)
        spread = float(len(rows))
        if self._by_text and tally.keys is not None:
            spread = float((np.unique(tally.keys[rows], return_counts=True)[1] ** 2).sum())
        weights = self._weights[rows] / usual_weight
        heavy = float(np.quantile(weights, _HEAVY_QUANTILE))
        return _Unlabelled(len(rows), total, squares, spread, float(weights.mean()), heavy)

    def _unseen_errors(self, rest: _Unlabelled) -> tuple[_Error, _Error]:
        """A typical false alarm, and a typical miss."""
        if not self._tally.has_classes:
            lowest, highest = self._farthest
            return _Error(-lowest, np.zeros(1), np.zeros(1)), _Error(highest, np.zeros(1), np.zeros(1))
        among_positive = rest.squares / np.maximum(rest.total, 1e-9)
        among_negative = (rest.total - rest.squares) / np.maximum(rest.rows - rest.total, 1e-9)
        # All of a class's probability may be false, even if it is spread thinly over many rows.
        false_alarm = _Error(self._slopes * among_positive, rest.total, self._slopes * rest.total)
        miss = 1 - self._slopes * among_negative
        negatives = rest.rows - rest.total
        return false_alarm, _Error(miss, negatives, miss * negatives)

    def _upper_bound(
        self, residuals: Floats, weights: Floats, unseen: _Error, rest: _Unlabelled, anchor: Floats | None
    ) -> Floats:
        """Of the sum of the unlabelled rows' residuals. `anchor` is that sum if the model's own share is right.

        The risk need not be split evenly between the sides, so long as the split does not depend on the labels (Pratt's
        construction). Most goes to the anchor's side, which narrows the interval unless the model is far off.
        """
        draws = np.append(np.ones(len(residuals)), _UNSEEN_ERRORS)
        count = draws.sum()
        values = np.vstack([residuals, unseen.size])
        sizes = np.append(weights, rest.heavy)
        mean = (draws * sizes) @ values / (draws @ sizes)
        gaps = sizes[:, None] * (values - mean)
        squares = gaps * gaps
        variance = draws @ squares / count
        skew = draws @ (squares * gaps) / count / np.maximum(variance, 1e-100) ** 1.5
        # That of a sum of further draws from a Pólya urn.
        skew *= (2 * rest.rows + count) / (count + 2) * np.sqrt((count + 1) / (rest.rows * (rest.rows + count)))
        error = np.sqrt(variance * (self._inflation * rest.rows**2 + count * rest.spread) / (count - 1))

        # Where the sample shows no error, the exact binomial bound is the wider one.
        exposed = np.maximum(len(residuals) / rest.weight * unseen.rows / rest.rows, 1)
        least = rest.rows * np.average(residuals, 0, weights) + unseen.total * (1 - _RISK ** (1 / exposed))

        def bound(risk: float) -> Floats:
            usual: Floats = rest.rows * mean + error * _skewed_quantile(1 - risk, skew)
            return usual.clip(min=least)

        if anchor is None:
            return bound(_USABLE_RISK / 2)
        return np.clip(anchor, bound(_RISK_TOWARDS_MODEL), bound(_USABLE_RISK - _RISK_TOWARDS_MODEL))


def _skewed_quantile(level: float, skew: Floats) -> Floats:
    """Of a gamma distribution with mean 0 and variance 1: ((1 + sz − s²)³ − 1) ÷ 3s, where s is a sixth of the skew."""
    sixth = np.clip(skew, -_MOST_SKEW, _MOST_SKEW) / 6
    shifted = ndtri(level) - sixth
    quantile: Floats = shifted * (1 + sixth * shifted + (sixth * shifted) ** 2 / 3)
    return quantile
