"""What the summary says of a classifier's scores."""

import pytest

from branchfit.reports.advice import advice
from branchfit.settings.compose import compose_settings

SCORES = {"train/rows": 200, "validation/rows": 200, "validation/accuracy": 0.8}
SCORES |= {"validation/accuracy_low": 0.75, "validation/accuracy_high": 0.85}


def said(scores, *overrides):
    return " ".join(advice(compose_settings(["data.train=rows.csv", *overrides]), SCORES | scores))


@pytest.mark.parametrize(
    ("baseline", "words"),
    [
        (0.7, "beats TF-IDF by 10.0 points"),
        (0.78, "2.0 points ahead of TF-IDF, which may be chance"),
        (0.8, "level with TF-IDF"),
        (0.82, "2.0 points behind TF-IDF, which may be chance"),
        (0.9, "loses to TF-IDF by 10.0 points"),
    ],
)
def test_a_lead_is_claimed_only_beyond_the_interval(baseline, words):
    assert words in said({"tfidf/validation/accuracy": baseline}, "experiment=auto")


@pytest.mark.parametrize(
    ("curve", "rows", "verdict", "step"),
    [
        ((0.6, 0.7, 0.75), 200, "should help", "label another 200 rows"),
        ((0.75, 0.75, 0.752), 200, "unlikely to help", "wrong labels"),
        ((0.75, 0.75, 0.752), 20, "too few labels to tell", "label another 20 rows"),
    ],
)
def test_the_next_step_follows_the_learning_curve(curve, rows, verdict, step):
    points = dict(zip(("curve/quarter", "curve/half", "curve/all"), curve, strict=True))
    words = said(points | {"train/rows": rows}, "experiment=auto")
    assert verdict in words and step in words


def test_the_bundled_encoder_points_to_fit_on_the_users_own_rows_only():
    assert "branchfit fit" in said({})
    assert "branchfit fit" not in said({}, "data.train=null")
