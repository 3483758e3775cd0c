"""The baselines of a task with many classes."""

import random

import numpy as np
import pytest
from scipy import sparse
from scipy.special import softmax
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.linear_model import LogisticRegression, Ridge
from support.runs import metrics, train, write_csv

from branchfit.evaluation import linear_models


@pytest.mark.parametrize("most_rows", [1000, 10], ids=["kernel", "iterative"])
@pytest.mark.parametrize("classes", [1, 70])
def test_ridge_on_n_grams_is_the_exact_solution_for_any_number_of_rows(monkeypatch, most_rows, classes):
    monkeypatch.setattr(linear_models, "_MOST_ROWS_FOR_KERNEL", most_rows)
    draw = np.random.default_rng(0)
    features = sparse.csr_matrix((draw.random((2200, 1500)) < 0.02).astype(np.float32) / 5)
    targets, weights = (draw.random((100, classes)) < 0.1).astype(np.float32), draw.uniform(0.5, 2, 100)
    targets[:, 0] = 0
    mean = np.average(targets, 0, weights)
    exact = Ridge(0.3, fit_intercept=False).fit(features[:100].toarray(), targets - mean, weights)
    scores = linear_models._ridge(features[:100], targets, weights, C=10)(features[100:])
    expected = exact.predict(features[100:]).reshape(-1, classes) + mean
    np.testing.assert_allclose(scores / linear_models._SCORES_TO_LOGITS, expected, atol=0.01)


def test_the_discriminant_agrees_with_scikit_learn_and_its_scores_are_centred():
    draw = np.random.default_rng(0)
    classes = draw.integers(6, size=200)
    features = draw.normal(size=(6, 8))[classes] + draw.normal(size=(200, 8))
    scores = linear_models._discriminant(features, np.eye(6)[classes], np.ones(200), C=1e7)(features)
    reference = LinearDiscriminantAnalysis(solver="lsqr").fit(features, classes)
    np.testing.assert_allclose(softmax(scores, 1), reference.predict_proba(features), atol=1e-4)
    np.testing.assert_allclose(scores.mean(1), 0, atol=1e-4)


@pytest.mark.parametrize(("task", "score"), [("single_label", "accuracy"), ("multi_label", "micro_f1")])
def test_many_classes_are_learned_without_logistic_regression_whose_time_grows_with_them(
    monkeypatch, tmp_path, tiny_lm, task, score
):
    monkeypatch.setattr(LogisticRegression, "fit", lambda *_: pytest.fail("logistic regression was fitted"))
    draw = random.Random(0)
    names = ["".join(draw.choices("abcdefghiklmnoprstu", k=8)) for _ in range(110)]
    data, test = (
        write_csv(tmp_path / f"{split}.csv", [(f"{word} {name}", name) for name in names for word in words])
        for split, words in (("train", ["the", "a", "this", "that"]), ("test", ["one"]))
    )
    arguments = f"data.train={data}", f"data.test={test}", f"task={task}", "data.holdout=0", "trainer.max_steps=1"
    scores = metrics(train(tmp_path / "run", f"pretrained={tiny_lm}", *arguments, "baselines=[tfidf,mean_pool]"))
    assert scores[f"tfidf/test/{score}"] > 0.95
    assert scores[f"mean_pool/test/{score}"] > 5 * scores[f"majority/test/{score}"]
