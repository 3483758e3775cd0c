"""The baseline that ignores the text."""

from itertools import product

import numpy as np
import pytest
import torch
from sklearn.metrics import f1_score
from support.runs import metrics, sample_rows, train, write_csv

from branchfit.evaluation.evaluator import constant_answers
from branchfit.tasks.multi_label import MultiLabel
from branchfit.tasks.regression import Regression
from branchfit.tasks.single_label import SingleLabel


def constant_scores(task, train, targets):
    task, logits = constant_answers(task, train, len(targets))
    return task.metrics(logits, targets)


def test_a_multi_label_run_is_set_against_the_commonest_label_though_most_rows_lack_it(tmp_path, tiny_lm):
    cells = ["neutral"] * 4 + list("abcdef")
    rows = [(text[:30], cells[row % 10]) for row, (text, _) in enumerate(sample_rows()[:60])]
    data, test = write_csv(tmp_path / "train.csv", rows[:40]), write_csv(tmp_path / "test.csv", rows[40:])
    arguments = f"data.train={data}", f"data.test={test}", "task=multi_label", "data.holdout=0", "baselines=[]"
    scores = metrics(train(tmp_path / "run", f"pretrained={tiny_lm}", *arguments, "trainer.max_steps=1"))
    assert scores["majority/test/micro_f1"] == pytest.approx(0.4)


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("settings", [{}, {"threshold": 0.9, "class_weights": "balanced"}])
def test_no_set_of_labels_has_a_better_micro_f1(seed, settings):
    draw = np.random.default_rng(seed)
    flags = draw.random((60, 5)) < draw.uniform(0.05, 0.5, 5)
    cells = [[str(label) for label in np.flatnonzero(row)] for row in flags]
    task = MultiLabel(**settings).fitted(cells)
    targets = task.targets(cells)
    answers = (np.tile(answer, (60, 1)) for answer in product([False, True], repeat=5))
    best = max(f1_score(flags.ravel(), answer.ravel()) for answer in answers)
    assert constant_scores(task, targets, targets)["micro_f1"] == pytest.approx(best)


def test_the_majority_is_that_of_the_training_rows_whatever_the_class_weights():
    task = SingleLabel(class_weights={"b": 100}).fitted(cells := list("aaab"))
    assert constant_scores(task, task.targets(cells), task.targets(list("abbbb")))["accuracy"] == pytest.approx(0.2)


def test_a_regression_is_set_against_the_training_mean():
    assert constant_scores(Regression(), torch.tensor([0.0, 1, 5]), torch.tensor([3.0, 5]))["mae"] == 2
