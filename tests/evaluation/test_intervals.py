"""The intervals around the headline scores."""

from statistics import fmean

import pytest
import torch
from scipy.stats import binomtest

from branchfit.evaluation import intervals
from branchfit.evaluation.intervals import for_all_the_labels, for_other_class_shares
from branchfit.tasks.single_label import SingleLabel


def scored(cells, noise=0.0):
    task = SingleLabel().fitted(cells)
    targets = task.targets(cells)
    logits = torch.randn(len(cells), len(task.labels), generator=torch.Generator().manual_seed(0)) * (0.01 + noise)
    return intervals.with_intervals(task, logits + torch.eye(len(task.labels))[targets], targets)


def test_a_perfect_score_is_exactly_1_and_has_an_interval_like_accuracy_s():
    runs = [scored(["a"] * rare + ["b"] * (34 - rare)) for rare in range(5, 18)]
    for scores in runs:
        for name in ("macro_f1", "average_precision"):
            assert scores[name] == 1
            assert scores[f"{name}_low"] == pytest.approx(scores["accuracy_low"], abs=0.01)
            assert scores[f"{name}_high"] == pytest.approx(1)


@pytest.mark.parametrize("classes", [3, 101])
def test_accuracy_has_wilson_s_interval_and_past_100_classes_no_other_score_has_one(classes):
    scores = scored([str(row % classes) for row in range(202)], noise=0.5)
    expected = binomtest(round(scores["accuracy"] * 202), 202).proportion_ci(method="wilson")
    assert (scores["accuracy_low"], scores["accuracy_high"]) == pytest.approx(expected, abs=1e-4)
    assert ("macro_f1_low" in scores) == (classes == 3)


def test_between_even_classes_the_bootstrap_of_f1_agrees_with_the_interval_of_accuracy():
    scores = scored(["a", "b"] * 200, noise=1)
    for end in ("low", "high"):
        assert scores[f"macro_f1_{end}"] == pytest.approx(scores[f"accuracy_{end}"], abs=0.01)


@pytest.mark.parametrize("classes", [3, 101])
def test_copies_of_the_rows_narrow_no_interval(classes):
    task = SingleLabel().fitted(cells := [str(row % classes) for row in range(202)])
    targets = task.targets(cells)
    logits = torch.randn(202, classes, generator=torch.Generator().manual_seed(0)) + torch.eye(classes)[targets]
    copied = intervals.with_intervals(task, logits.repeat(5, 1), targets.repeat(5), list(range(202)) * 5)
    assert copied == pytest.approx(intervals.with_intervals(task, logits, targets), abs=1e-5)


def test_one_text_that_is_half_the_rows_leaves_little_certainty():
    assert intervals.effective_rows([100] + [1] * 100) == pytest.approx(4, abs=0.1)


def test_cross_validation_s_interval_is_stretched_towards_the_better_end_alone():
    scores = {"r2": 0.5, "r2_low": 0.4, "r2_high": 0.6, "mae": 2, "mae_low": 1, "mae_high": 3}
    of_three, of_ten = (for_all_the_labels(scores, folds) for folds in (3, 10))
    assert {key for key in scores if of_three[key] != scores[key]} == {"r2_high", "mae_low"}
    assert 0.6 < of_ten["r2_high"] < of_three["r2_high"] < 0.65
    assert 1 > of_ten["mae_low"] > of_three["mae_low"] > 0.9


def test_what_a_model_gains_from_knowing_its_rows_class_shares_is_taken_off_the_low_end():
    task = SingleLabel().fitted(list("abcde"))
    generator = torch.Generator().manual_seed(0)
    flattered = []
    lowered = []
    for targets in torch.randint(5, (100, 24), generator=generator):
        # What stratified folds teach of texts that say nothing, so new rows would be right one time in five.
        logits = targets.bincount(minlength=5).clamp(min=0.5).log() + 0.1 * torch.randn(24, 5, generator=generator)
        scores = task.metrics(logits, targets)
        scores["accuracy_low"] = scores["accuracy"]
        flattered.append(scores["accuracy"])
        lowered.append(for_other_class_shares(scores, task, logits, targets, range(24))["accuracy_low"])
    assert fmean(flattered) > 0.28
    assert fmean(lowered) == pytest.approx(0.2, abs=0.03)


def test_a_sure_model_s_cross_validated_interval_is_that_of_fewer_rows():
    task = SingleLabel().fitted(["a", "b"])
    targets = torch.arange(300) % 2
    logits = 5 * torch.eye(2)[torch.cat([1 - targets[:30], targets[30:]])]
    scores = intervals.with_intervals(task, logits, targets, folds=3)
    assert scores["accuracy_low"] == pytest.approx(intervals.wilson(0.9, 200)[0])
