"""A classifier that needs no folder: as it is fitted, updated and pickled."""

import copy
import io
import pickle
import shutil
from pathlib import Path

import joblib
import numpy as np
import pytest
import torch
from support.encoder_zoo import hub_folder
from support.runs import train

import branchfit
from branchfit.features.compute import Compute
from branchfit.store.encoder import SavedEncoder

# A tokenizer's own pickle would take the marker for one.
TEXTS = ["A dull film.", "good [SEP] and warm 😀", "The acting was superb, and so was the score."]
LSTM = Path(__file__).parents[1] / "released" / "format-1" / "lstm"
KINDS = {
    "adapter": ["head=hybrid", "schedule=adapter", "head.att=[4]", "head.agg=[4]"],
    "trained encoder": ["schedule=full"],
}


@pytest.fixture(scope="module", params=["released", *KINDS])
def source(request, tmp_path_factory):
    if request.param == "released":
        return LSTM
    hub = hub_folder(tmp_path_factory, "headless")
    short = ["trainer.max_steps=2", "data.sample=40", "data.test_sample=10", "data.folds=null", "baselines=[]"]
    return train(tmp_path_factory.mktemp("run"), f"pretrained=hf:{hub}", *short, *KINDS[request.param])


@pytest.fixture
def folder(source, tmp_path):
    return shutil.copytree(source, tmp_path / "copy")


def assert_same(model, other):
    np.testing.assert_array_equal(model.predict_proba(TEXTS), other.predict_proba(TEXTS))
    assert model.explain(TEXTS[1]).to_dict() == other.explain(TEXTS[1]).to_dict()


def test_it_outlives_the_encoders_folder_and_predicts_as_after_saving(folder, tmp_path):
    loaded = branchfit.load(folder, "label")
    head = loaded._head
    # Digits that a head's file does not keep.
    for weights in head.readout.parameters():
        weights.mul_(1.0001)
    before = copy.deepcopy(head.readout.state_dict())
    saved = SavedEncoder(loaded._model.saved.folder)
    model = branchfit.Classifier.of(saved, {"label": head}, Compute.choose("cpu"), {"train/rows": 3})
    shutil.rmtree(folder)
    model.save(tmp_path / "saved")
    assert_same(model, branchfit.load(tmp_path / "saved", device="cpu"))
    assert model.scores == {"train/rows": 3}
    torch.testing.assert_close(head.readout.state_dict(), before, rtol=0, atol=0)


def test_an_updated_one_can_be_saved_when_its_first_folder_is_gone(folder, tmp_path):
    updated = branchfit.load(folder, "label").update(TEXTS, ["neg", "pos", "new"])
    shutil.rmtree(folder)
    updated.save(tmp_path / "saved")
    assert_same(updated, branchfit.load(tmp_path / "saved"))
    assert updated.labels == ["neg", "pos", "new"] and updated.scores == {}


def test_a_pickle_needs_neither_the_folder_nor_the_cache(folder, tmp_path, monkeypatch):
    model = branchfit.load(folder, "label")
    model.explain(TEXTS[0])
    scores = model.scores
    pickled = pickle.dumps(model)
    joblib.dump(model, dumped := io.BytesIO())
    twin = copy.deepcopy(model)
    shutil.rmtree(folder)
    monkeypatch.setenv("BRANCHFIT_CACHE", str(tmp_path / "empty"))
    for again in (pickle.loads(pickled), joblib.load(io.BytesIO(dumped.getvalue())), twin):
        assert_same(model, again)
        assert again.scores == scores
    pickle.loads(pickled).save(tmp_path / "saved")
    assert branchfit.load(tmp_path / "saved").labels == model.labels


def test_a_pickle_from_a_gpu_opens_on_a_machine_without_it(caplog):
    model = branchfit.load(LSTM, "label")
    model._model._asked = Compute(torch.device("cuda:63"), "fp16")
    assert pickle.loads(pickle.dumps(model)).predict(TEXTS) == model.predict(TEXTS)
    assert "cannot run the model on cuda:63" in caplog.text


def test_a_head_is_never_saved_beside_an_encoder_that_replaced_its_own(tmp_path):
    folder = shutil.copytree(LSTM, tmp_path / "model")
    model = branchfit.load(folder, "label")
    shutil.copytree(LSTM.with_name("bilstm") / "encoder", folder / "encoder", dirs_exist_ok=True)
    with pytest.raises(branchfit.BranchFitError, match="removed or replaced"):
        model.save(tmp_path / "saved")
    assert not (tmp_path / "saved").exists()


def test_every_released_tokenizer_is_read_from_memory():
    encoders = [SavedEncoder(path.parent) for path in LSTM.parents[1].rglob("encoder.json")]
    by_kind = {saved.manifest.tokenizer: saved for saved in encoders if "words" not in saved.manifest.tokenizer}
    assert len(by_kind) >= 3
    for saved in by_kind.values():
        ids = pickle.loads(pickle.dumps(saved)).tokenizer.encode([(TEXTS[1],)])
        np.testing.assert_array_equal(ids, saved.tokenizer.encode([(TEXTS[1],)]))


def test_models_on_one_encoder_hold_one_copy_of_it():
    first = SavedEncoder(LSTM / "encoder").in_memory()
    assert pickle.loads(pickle.dumps(first))._files is first._files is SavedEncoder(first.folder).in_memory()._files
