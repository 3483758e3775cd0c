"""Shares with no checked row: the model's mean probabilities, corrected by its errors on held-out rows.

The correction assumes label shift: the classes' shares may have moved, but a class's texts are as in training.
Every interval also spans the one that holds if the probabilities are simply right for these texts.
"""

import numpy as np
from scipy.special import betaincinv

from branchfit.inference.counting.tally import ErrorRate, Estimate, Floats, HeldOut, Positions, Tally, Z

_EM_STEPS = 100
_EM_TOLERANCE = 1e-5
_MOST_NUMBERS_FITTED = 500_000
# What the probabilities themselves say of a class counts for this many held-out rows.
_PRIOR_ROWS = 2
# The held-out rows were answered by folds, which err otherwise than the saved head does.
_INFLATION = 1.5
# The shares that are tried for an interval. They lie closest near 0, where those of rare classes are.
_CANDIDATES = np.linspace(0, 1, 1001)[:, None] ** 2
# The variances that are tried for the move of a label's mean, as multiples of the label's variance between rows.
_MOVES = 2.0 ** np.arange(-11, 2)
# A label is corrected in full if having it raises its prediction by this much, and in part below that.
_WELL_RECOGNISED = 0.8

Bounds = tuple[Floats, Floats, Floats]
"""A share, and the ends of its interval."""


def estimate_unchecked(tally: Tally, rows: Positions) -> Estimate:
    """Any labels that these rows have count for themselves alone."""
    rest = rows[~tally.is_labelled[rows]]
    if isinstance(tally.errors, HeldOut):
        held_out = HeldOut(*map(tally.padded, tally.errors))
        share, low, high = _corrected(tally, rest, held_out)
    else:
        share, low, high = _bounded(tally, rest, tally.errors)
    share, low, high = (len(rest) * mean for mean in (share, low, high))
    if tally.has_classes:
        # Nothing is known of a text that the encoder cannot read, nor of how much of an unmeasured class is missed.
        unread = int(np.isin(tally.unread, rest).sum())
        low = np.floor(low - unread).clip(0, len(rest))
        high = np.ceil(high + unread).clip(0, len(rest))
        high[tally.predicted.shape[1] :] = len(rest)
        high[tally.unmeasured] = len(rest)
    known = tally.known_total(rows)
    share, low, high = ((known + total) / len(rows) for total in (np.clip(share, low, high), low, high))
    return Estimate(share, low, high, len(rows), 0, "model")


def _corrected(tally: Tally, rows: Positions, held_out: HeldOut) -> Bounds:
    mean = _mean(tally, rows)
    residuals = held_out.truth - held_out.predicted
    variance = ((residuals**2).sum(0) + tally.spread**2) / len(residuals)
    reach = Z * np.sqrt(variance * (_INFLATION / len(residuals) + 1 / len(rows)))
    if tally.kind == "single_label":
        unshifted = _mean(tally, rows, _class_biases(held_out))
        share, low, high = _one_of_several(tally, rows, held_out, unshifted)
    else:
        unshifted = mean + residuals.mean(0)
        share, low, high = _linear(held_out, mean, unshifted, len(rows), tally.spread**2)
    return share, np.minimum(low, unshifted - reach), np.maximum(high, unshifted + reach)


def _mean(tally: Tally, rows: Positions, weights: Floats | None = None) -> Floats:
    total = np.zeros(len(tally.labels))
    for block in tally.blocks(rows):
        predicted = tally.predictions(block)
        total += (predicted if weights is None else _reweighted(predicted, weights)).sum(0)
    return total / len(rows)


def _reweighted(probabilities: Floats, weights: Floats) -> Floats:
    """By Bayes' rule, where each class is so many times as common."""
    weighted = probabilities * weights
    reweighted: Floats = weighted / weighted.sum(1, keepdims=True)
    return reweighted


def _class_biases(held_out: HeldOut) -> Floats:
    """The weights under which each class's held-out probabilities sum to about its rows."""
    biases = np.ones(held_out.truth.shape[1])
    for _ in range(10):
        expected = _reweighted(held_out.predicted, biases).sum(0)
        biases = (held_out.truth.sum(0) + _PRIOR_ROWS) / (expected / biases + _PRIOR_ROWS)
    return biases


def _likeliest_weights(probabilities: Floats, before: Floats, rows_before: int) -> Floats:
    """How many times as common each class has become, by expectation-maximisation. One row's worth says: as common."""
    smoothing = 1 / rows_before + 1 / len(probabilities)
    weights = np.ones(len(before))
    shares = before
    for _ in range(_EM_STEPS):
        previous = shares
        shares = weights * ((1 / (probabilities @ weights)) @ probabilities) / len(probabilities)
        weights = (shares + smoothing) / (before + smoothing)
        if np.abs(shares - previous).max() < _EM_TOLERANCE:
            break
    return weights


def _thinned(tally: Tally, rows: Positions) -> Floats:
    most = max(1000, _MOST_NUMBERS_FITTED // len(tally.labels))
    return tally.predictions(rows if len(rows) <= most else np.random.default_rng(0).choice(rows, most, False))


def _one_of_several(tally: Tally, rows: Positions, held_out: HeldOut, unshifted: Floats) -> Bounds:
    biases = _class_biases(held_out)
    before = _reweighted(held_out.predicted, biases)
    now = _reweighted(_thinned(tally, rows), biases)
    weights = _likeliest_weights(now, before.mean(0), len(before))
    shifted = _mean(tally, rows, biases * weights)

    # A poor model's correction is mostly noise unless the shares have plainly moved, hence James-Stein shrinkage.
    noise = (before.var(0) + 1 / len(before)) * (1 / len(before) + 1 / len(rows))
    evidence = np.mean((unshifted - before.mean(0)) ** 2 / noise)
    share = unshifted + (shifted - unshifted) * max(0, 1 - 1 / max(evidence, 1e-9))

    # Fieller's interval: the shares under which the mean probability is within chance of what was found.
    before = _reweighted(before, weights)
    now = _reweighted(now, weights)
    others = (1 - held_out.truth) * (held_out.truth @ weights)[:, None]
    hit, hit_variance, hit_rows = _response(before, held_out.truth, now, now)
    alarm, alarm_variance, alarm_rows = _response(before, others, now, 1 - now)
    # Half an error that no held-out row happened to show.
    hit_variance += 0.5 * (hit - alarm) ** 2 / hit_rows
    alarm_variance += 0.5 * (hit - alarm) ** 2 / alarm_rows
    having = _CANDIDATES
    lacking = 1 - _CANDIDATES
    variance = _INFLATION * (having**2 * hit_variance / hit_rows + lacking**2 * alarm_variance / alarm_rows)
    variance += (having * hit_variance + lacking * alarm_variance) / len(rows)
    is_plausible = (having * hit + lacking * alarm - shifted) ** 2 <= Z**2 * variance
    low = np.where(is_plausible, having, shifted).min(0)
    high = np.where(is_plausible, having, shifted).max(0)
    return share, np.minimum(low, shifted), np.maximum(high, shifted)


def _response(before: Floats, members: Floats, now: Floats, expected: Floats) -> Bounds:
    """The mean and variance of each class's probability among some held-out rows, and how many rows they count as.

    `members` weighs those rows. `expected` weighs the file's by their chance to be such, in place of a few more.
    """
    total = np.maximum(members.sum(0), 1e-100)
    rows = total**2 / np.maximum((members**2).sum(0), 1e-100)
    members = members * rows / total
    expected = expected * _PRIOR_ROWS / np.maximum(expected.sum(0), 1e-100)
    rows += _PRIOR_ROWS
    mean = ((members * before).sum(0) + (expected * now).sum(0)) / rows
    square = ((members * before**2).sum(0) + (expected * now**2).sum(0)) / rows
    return mean, np.maximum(square - mean**2, 0), rows


def _linear(held_out: HeldOut, mean: Floats, unshifted: Floats, rows: int, unit: float) -> Bounds:
    """For several labels a row, or a number. One label's rise lifts others' predictions too, so all are solved at once.

    The mean predictions move by `response` × the labels' move. That has a normal prior, with the likeliest variance.
    """
    count, labels = held_out.truth.shape
    truth = held_out.truth - held_out.truth.mean(0)
    predicted = held_out.predicted - held_out.predicted.mean(0)
    inverse = np.linalg.inv(truth.T @ truth + unit * np.eye(labels))
    response = (inverse @ truth.T @ predicted).T
    residuals = predicted - truth @ response.T
    noise = residuals.T @ residuals / max(count - labels, count / 2)
    noise = 0.8 * noise + np.diag(0.2 * noise.diagonal() + 1e-9 * unit)
    variances = truth.var(0) + 0.5 * unit / count
    chance = 1 / count + 1 / rows
    moved = mean - held_out.predicted.mean(0)

    def covariance(prior: Floats) -> Floats:
        covariance: Floats = (response * prior) @ response.T + noise * (chance + prior @ inverse.diagonal())
        return covariance

    def surprise(prior: Floats) -> float:
        matrix = covariance(prior)
        return float(moved @ np.linalg.solve(matrix, moved) + np.linalg.slogdet(matrix)[1])

    prior = min((variances * (move + chance) for move in _MOVES), key=surprise)
    gain = np.linalg.solve(covariance(prior), response * prior).T
    shifted = held_out.truth.mean(0) + gain @ moved
    reach = Z * np.sqrt(_INFLATION * np.maximum(prior * (1 - np.einsum("ij,ji->i", gain, response)), 0))
    trust = np.clip(response.diagonal() / _WELL_RECOGNISED, 0, 1)
    return unshifted + trust * (shifted - unshifted), shifted - reach, shifted + reach


def _bounded(tally: Tally, rows: Positions, errors: ErrorRate | None) -> Bounds:
    """Without held-out rows. A class's count of decisions is off by no more than the rows that are wrong."""
    share = _mean(tally, rows)
    if not tally.has_classes:
        return share, share - Z * tally.spread, share + Z * tally.spread
    counted = np.sum([tally.padded(tally.decided[block]).sum(0) for block in tally.blocks(rows)], 0) / len(rows)
    if errors is None:
        # Its probabilities may never have been calibrated.
        return counted, np.zeros_like(share), np.ones_like(share)
    if tally.kind == "single_label" and any(errors.shares):
        before = tally.padded(np.array([errors.shares]))[0] / sum(errors.shares)
        share = _mean(tally, rows, _likeliest_weights(_thinned(tally, rows), before, errors.rows))
    # Both the held-out rows and these are draws, so together they say as much as fewer rows would.
    worth = len(rows) / (len(rows) + errors.rows)
    most_wrong = betaincinv(worth * errors.wrong + 1, worth * (errors.rows - errors.wrong) + 1e-9, 0.95)
    return share, counted - most_wrong, counted + most_wrong
