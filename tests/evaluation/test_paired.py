"""The paired test of a model's lead over a baseline."""

import pytest
import torch
from scipy.stats import binomtest, permutation_test

from branchfit.evaluation.paired import p_value
from branchfit.tasks.multi_label import MultiLabel
from branchfit.tasks.regression import Regression
from branchfit.tasks.single_label import SingleLabel

TASK = SingleLabel().fitted(["a", "b"])


def wrong_on(rows, copies=1):
    """A system for 32 rows of the first class."""
    logits = torch.tensor([[float(row not in rows), 0.5] for row in range(32)])
    return TASK, logits.repeat(copies, 1)


@pytest.mark.parametrize(("ours", "theirs"), [(0, 4), (2, 6), (0, 8), (5, 5)])
@pytest.mark.parametrize("copies", [1, 10])
def test_accuracy_has_mcnemar_s_exact_test_however_often_the_rows_are_copied(ours, theirs, copies):
    first, second = wrong_on(range(ours), copies), wrong_on(range(ours, ours + theirs), copies)
    targets = torch.zeros(32 * copies, dtype=torch.long)
    expected = binomtest(ours, ours + theirs).pvalue
    assert p_value(first, second, targets, list(range(32)) * copies) == pytest.approx(expected, abs=0.025)


def test_equal_answers_are_no_evidence():
    assert p_value(wrong_on([1]), wrong_on([1]), torch.zeros(32, dtype=torch.long), range(32)) == 1


@pytest.mark.parametrize("task", [MultiLabel(labels=("a", "b", "c")), Regression()])
def test_other_scores_agree_with_swapping_the_answers_in_every_way(task):
    noise = torch.randn(3, 8, len(task.labels), generator=torch.Generator().manual_seed(0))
    targets = noise[0] > 0 if task.has_classes else noise[0, :, 0]
    logits = torch.cat([noise[0] + noise[1], noise[0] + 2 * noise[2]])

    def lead(*rows):
        ours, theirs = (task.metrics(logits[chosen], targets)[task.headline[0]] for chosen in rows)
        return ours - theirs

    expected = permutation_test((range(8), range(8, 16)), lead, permutation_type="samples").pvalue
    assert p_value((task, logits[:8]), (task, logits[8:]), targets, range(8)) == pytest.approx(expected, abs=0.03)
