"""The scores are scikit-learn's, whether of a whole set, of batches or of several ranks."""

import numpy as np
import pytest
import torch
from sklearn import metrics as reference
from support.scored_rows import KINDS, scored_rows

from branchfit.tasks.single_label import SingleLabel


def reference_scores(task, logits, targets):
    if task.kind == "regression":
        pair = (targets.double(), logits[:, 0].double())
        scores = {"mae": reference.mean_absolute_error(*pair), "rmse": reference.root_mean_squared_error(*pair)}
        return scores | ({"r2": reference.r2_score(*pair)} if len(targets.unique()) > 1 else {})
    probabilities = task.probabilities(logits.double()).numpy()
    decided = task.chosen(logits).numpy()
    targets = targets.numpy()
    if task.kind == "single_label":
        true = targets[:, None] == np.arange(len(task.labels))
        confidence = probabilities.max(1)
        bins = np.digitize(confidence, torch.linspace(0, 1, 16, dtype=torch.float64))
        gaps = np.bincount(bins, confidence - (probabilities.argmax(1) == targets))
        scores = {"calibration_error": np.abs(gaps).sum() / len(targets)}
        present = None
    else:
        # scikit-learn takes a single column for two classes.
        true = targets = np.pad(targets, [(0, 0), (0, 1)])
        decided = np.pad(decided, [(0, 0), (0, true.shape[1] - decided.shape[1])])
        scores = {"micro_f1": reference.f1_score(true, decided, average="micro", zero_division=0)}
        present = (true | decided).any(0).nonzero()[0].tolist() or [0]
    scores["accuracy"] = reference.accuracy_score(targets, decided)
    scores["macro_f1"] = reference.f1_score(targets, decided, labels=present, average="macro", zero_division=0)
    ranked = [1] if getattr(task, "positive_label", None) else range(len(task.labels))
    areas = [reference.average_precision_score(true[:, at], probabilities[:, at]) for at in ranked if true[:, at].any()]
    return scores | ({"average_precision": np.mean(areas)} if areas else {})


def close_to(scores):
    return pytest.approx(scores, rel=1e-6, abs=1e-6)


@pytest.mark.filterwarnings("ignore:::sklearn", "error:::torchmetrics")
@pytest.mark.parametrize("kind", KINDS)
def test_the_scores_are_scikit_learn_s(kind):
    for seed in range(80):
        task, logits, targets = scored_rows(kind, seed)
        assert task.metrics(logits, targets) == close_to(reference_scores(task, logits, targets)), seed


def test_the_most_classes_are_scored_without_a_table_of_their_pairs():
    task = SingleLabel(labels=tuple(map(str, range(10_000))), threshold=None)
    targets = torch.arange(20)
    with torch.profiler.profile(profile_memory=True) as profile:
        scores = task.metrics(task.certain_logits(targets), targets)
    assert scores["macro_f1"] == scores["average_precision"] == 1
    assert max(event.cpu_memory_usage for event in profile.events()) < 10_000_000
