"""The intervals around the headline scores."""

import pytest
import torch
from scipy.stats import binomtest

from branchfit.evaluation import intervals
from branchfit.tasks import single_label
from branchfit.tasks.ranking import average_precision
from branchfit.tasks.single_label import SingleLabel


def scored(cells, noise=0.0):
    task = SingleLabel().fitted(cells)
    targets = task.targets(cells)
    logits = torch.randn(len(cells), len(task.labels), generator=torch.Generator().manual_seed(0)) * (0.01 + noise)
    return intervals.with_intervals(task, logits + torch.eye(len(task.labels))[targets], targets)


def test_a_score_that_is_perfect_but_for_rounding_has_an_interval_like_its_neighbours(monkeypatch):
    monkeypatch.setattr(single_label, "average_precision", lambda *own: average_precision(*own) - 2e-7)
    runs = [scored(["a"] * rare + ["b"] * (34 - rare)) for rare in range(5, 18)]
    assert any(0.999999 < scores["average_precision"] < 1 for scores in runs)
    for scores in runs:
        for name in ("macro_f1", "average_precision"):
            assert scores[f"{name}_low"] == pytest.approx(scores["accuracy_low"], abs=0.01)
            assert scores[f"{name}_high"] == pytest.approx(1)


@pytest.mark.parametrize("classes", [3, 101])
def test_accuracy_has_wilson_s_interval_and_past_100_classes_no_other_score_has_one(classes):
    scores = scored([str(row % classes) for row in range(202)], noise=0.5)
    expected = binomtest(round(scores["accuracy"] * 202), 202).proportion_ci(method="wilson")
    assert (scores["accuracy_low"], scores["accuracy_high"]) == pytest.approx(expected, abs=1e-4)
    assert ("macro_f1_low" in scores) == (classes == 3)


def test_between_even_classes_the_bootstrap_of_f1_agrees_with_the_interval_of_accuracy(monkeypatch):
    monkeypatch.setattr(intervals, "_RESAMPLES", 200)
    scores = scored(["a", "b"] * 200, noise=1)
    for end in ("low", "high"):
        assert scores[f"macro_f1_{end}"] == pytest.approx(scores[f"accuracy_{end}"], abs=0.01)
