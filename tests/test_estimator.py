import pickle
import shutil
import tempfile
import warnings
from unittest.mock import Mock

import hydra
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from sklearn.base import clone, is_classifier, is_regressor
from sklearn.exceptions import NotFittedError
from sklearn.metrics import log_loss
from sklearn.model_selection import GridSearchCV, cross_val_score
from support.encoder_zoo import pretrained
from support.runs import TINY_ENCODER, sample_rows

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


@pytest.mark.parametrize("schedule", ["head_only", "full"])
def test_it_is_saved_and_pickled_after_the_cache_is_cleared(tmp_path, tmp_path_factory, schedule):
    settings = {"cache": tmp_path / "cache", "trainer.max_steps": 2}
    hub = pretrained(tmp_path_factory, "headless")
    fitted = branchfit.BranchFitClassifier(hub, "concat", schedule=schedule, holdout=0, settings=settings)
    probabilities = fitted.fit(TEXTS, LABELS).model_.predict_proba(TEXTS)
    shutil.rmtree(tmp_path / "cache")
    fitted.save(tmp_path / "model")
    for again in (branchfit.load(tmp_path / "model"), pickle.loads(pickle.dumps(fitted)).model_):
        np.testing.assert_array_equal(again.predict_proba(TEXTS), probabilities)
        assert again.explain(TEXTS[0]).to_dict() == fitted.explain(TEXTS[0]).to_dict()


@pytest.mark.parametrize("schedule", ["gradual", "full"])
def test_a_schedule_that_trains_the_encoder_needs_no_other_argument(tiny_lm, schedule):
    estimator = branchfit.BranchFitClassifier(tiny_lm, schedule=schedule, settings={"trainer.max_steps": 2})
    fitted = estimator.fit(TEXTS, LABELS)
    assert len(fitted.predict(TEXTS)) == len(TEXTS)
    assert fitted.model_._model.saved.manifest.trained


def test_an_encoder_in_its_settings_starts_from_random_weights():
    sizes = dict(word.split("=", 1) for word in TINY_ENCODER)
    settings = sizes | {"schedule": "full", "trainer.max_steps": 2}
    fitted = branchfit.BranchFitClassifier(holdout=0, settings=settings).fit(*zip(*sample_rows()[:60], strict=True))
    assert fitted.model_._model.saved.manifest.name.startswith("awd_lstm")


def test_with_nothing_set_it_sets_nothing_for_fit(estimator, monkeypatch):
    model = estimator.set_params(epochs=1).fit(TEXTS, LABELS).model_
    fit = Mock(return_value=model)
    monkeypatch.setattr("branchfit.api.fit", fit)
    branchfit.BranchFitClassifier().fit(TEXTS, LABELS)
    defaults = {"pretrained": "auto", "seed": 0, "device": "auto"}
    assert fit.call_args.kwargs == {"task": "single_label", "settings": {}, **defaults}


def test_a_named_head_and_a_named_holdout_are_what_it_uses(tiny_lm):
    quick = {"trainer.max_steps": 2}
    named = branchfit.BranchFitClassifier(tiny_lm, "concat", settings=quick).fit(TEXTS, LABELS)
    assert named.model_._head.description.head.kind == "concat" and "tfidf/validation/accuracy" not in named.scores_
    texts, labels = zip(*sample_rows()[:240], strict=True)
    held_out = branchfit.BranchFitClassifier(tiny_lm, holdout=0.25, baselines=[], settings=quick).fit(texts, labels)
    assert held_out.model_._head.description.head.kind == "hybrid"
    assert held_out.scores_["validation/rows"] == pytest.approx(60, abs=2)


@pytest.mark.parametrize(
    ("labels", "classes"),
    [
        ([10, 2.0, 2, None], [2, 10]),
        (pl.Series([True, False, False, None]), [False, True]),
        ([1, "1", "b", pd.NA], ["1", "b"]),
        (pa.array([[10], [2, 10], [], None]), [2, 10]),
        (pl.DataFrame({"rude": [1, 0, 0, None], "late": [1, 1, 0, None]}), ["rude", "late"]),
        ([[1, 0, 0], [0, 1, 0], [1, 1, 0], None], [0, 1, 2]),
    ],
)
def test_its_classes_are_the_callers_and_unlabelled_texts_are_not_scored(estimator, labels, classes):
    texts = ["good film", "never the", "the film", "good"]
    estimator.set_params(epochs=1).fit(texts, labels)
    assert estimator.classes_.tolist() == classes and estimator.predict_proba(texts).shape == (4, len(classes))
    assert estimator.score(texts, labels, [1, 1, 1, 100]) == estimator.score(texts[:3], labels[:3])
    assert estimator.score(texts, estimator.predict(texts)) == 1


@pytest.mark.parametrize("frame", [pd.DataFrame, pl.DataFrame, pa.table])
def test_every_entry_takes_any_data_frame(estimator, tiny_lm, frame):
    rows = [dict(zip(("subject", "body"), text.split(" ", 1), strict=True)) for text in TEXTS]
    texts = frame({field: [row[field] for row in rows] for field in rows[0]})
    given = [None, None, *LABELS[2:]]
    labels = frame({"topic": given})
    model = estimator.set_params(epochs=1).fit(texts, labels).model_
    np.testing.assert_array_equal(model.predict_proba(texts), model.predict_proba(rows))
    assert model.explain(texts[:1]).to_dict() == model.explain(rows[0]).to_dict()
    updated = [model.update(texts, labels), model.update(rows, given)]
    np.testing.assert_array_equal(*(new.predict_proba(rows) for new in updated))
    assert sorted(branchfit.suggest(texts, labels, pretrained=tiny_lm)) == [0, 1]
    np.testing.assert_array_equal(
        branchfit.audit(texts, labels, pretrained=tiny_lm), branchfit.audit(rows, given, pretrained=tiny_lm)
    )


def test_none_is_no_correction_whatever_a_blank_meant_in_training(estimator):
    estimator.set_params(task="multi_label", epochs=1, settings={"task.blank": "no_label"})
    model = estimator.fit(TEXTS, [["a"], None] * 24).model_
    assert model.scores["train/rows"] == 48
    assert model.update(TEXTS[:2], [["a"], None])._head.summary.evidence.corrections == 1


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
