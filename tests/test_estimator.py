import pickle
import tempfile
import warnings

import hydra
import numpy as np
import pandas as pd
import pytest
from sklearn.base import clone, is_classifier, is_regressor
from sklearn.exceptions import NotFittedError
from sklearn.metrics import log_loss
from sklearn.model_selection import GridSearchCV, cross_val_score

import branchfit

TEXTS = [f"{n} {('good', 'never')[n % 2]} {('film', 'the')[n // 2 % 2]}" for n in range(48)]
LABELS = [(2, 10)[n % 2] for n in range(48)]


@pytest.fixture
def estimator(tiny_lm):
    settings = {"layers.index": 1, "schedule.drop_mult": 0}
    return branchfit.BranchFitClassifier(
        tiny_lm, "branching", epochs=20, holdout=0, precision="fp32", settings=settings
    )


def test_it_learns_saves_and_pickles(tmp_path, estimator):
    with pytest.raises(NotFittedError):
        estimator.predict(TEXTS)
    estimator.fit(pd.Series(TEXTS, index=range(48, 0, -1)), pd.Series(LABELS)).save(tmp_path / "model")
    probabilities = estimator.predict_proba(np.array(TEXTS))
    assert estimator.predict(TEXTS).tolist() == LABELS == estimator.classes_[probabilities.argmax(1)].tolist()
    assert branchfit.load(tmp_path / "model").predict(TEXTS) == list(map(str, LABELS))
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(estimator)).predict_proba(TEXTS), probabilities)
    np.testing.assert_allclose(
        clone(estimator).fit(np.array(TEXTS)[:, None], LABELS).predict_proba(TEXTS), probabilities
    )
    with pytest.raises(branchfit.BranchFitError, match="not empty"):
        estimator.save(tmp_path / "model")


def test_it_works_in_model_selection(estimator):
    assert is_classifier(estimator)
    assert cross_val_score(estimator, TEXTS, LABELS, cv=2, scoring="roc_auc").min() > 0.9
    search = GridSearchCV(estimator, {"lr": [1e-9, 0.02]}, cv=2, scoring="neg_log_loss").fit(TEXTS, LABELS)
    assert search.best_params_ == {"lr": 0.02}


def test_other_tasks_answer_in_the_form_they_were_given(estimator):
    lists = [text.split()[1:] for text in TEXTS]
    assert estimator.set_params(task="multi_label").fit(TEXTS, lists).score(TEXTS, lists) > 0.9
    flags = np.array([["good" in text, "film" in text, False] for text in TEXTS], int)
    assert estimator.fit(TEXTS, flags.tolist()).predict(TEXTS[:2]).tolist() == [[1, 1, 0], [0, 1, 0]]
    fields = pd.DataFrame([text.split(" ", 1) for text in TEXTS], columns=["n, 'id'", "body"])
    assert is_regressor(estimator.set_params(task="regression"))
    assert estimator.fit(fields, LABELS).score(fields, LABELS) > 0.8


@pytest.mark.parametrize(
    ("texts", "labels", "message"),
    [
        (["a", np.nan], [0, 1], "text 1 is 'nan'"),
        (["a", "b"], [None, None], "no text has a label"),
        (["a"], [0, 1], "1 texts"),
    ],
)
def test_bad_input_is_named(estimator, texts, labels, message):
    with pytest.raises(branchfit.BranchFitError, match=message):
        estimator.fit(texts, labels)


def test_it_fits_inside_a_users_hydra_app_and_leaves_that_as_it_was(tmp_path, estimator):
    (tmp_path / "mine.yaml").write_text("answer: 42")
    with hydra.initialize_config_dir(str(tmp_path), version_base="1.3"):
        assert estimator.set_params(epochs=1).fit(TEXTS, LABELS).classes_.tolist() == [2, 10]
        assert hydra.compose("mine").answer == 42


def test_a_fit_leaves_no_copy_of_the_encoder_behind(tmp_path, estimator, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    estimator.set_params(epochs=1).fit(TEXTS, LABELS)
    assert not list(tmp_path.rglob("*.safetensors"))


def test_a_continuous_target_is_not_taken_for_classes(estimator):
    with pytest.raises(branchfit.BranchFitError, match="task='regression'"):
        estimator.fit(TEXTS, np.linspace(0, 1, len(TEXTS)))


def test_log_loss_takes_its_probabilities_and_a_loaded_model_its_data_frame(tmp_path, estimator):
    frame = pd.DataFrame([text.split(" ", 1) for text in TEXTS], columns=["subject", "body"])
    probabilities = estimator.fit(frame, LABELS).save(tmp_path / "model").predict_proba(frame)
    with warnings.catch_warnings(action="error"):
        assert log_loss(LABELS, probabilities) < 0.5
    loaded = branchfit.load(tmp_path / "model", precision="fp32")
    assert loaded.predict(frame) == [str(label) for label in estimator.predict(frame)]
