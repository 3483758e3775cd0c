"""Flipped, zeroed and lost bytes in any saved or cached file are refused by name or rebuilt. No answer changes."""

import json
import random
import shutil
from contextlib import contextmanager

import numpy as np
import pytest
import torch
from support.encoder_zoo import pretrained
from support.runs import SHORT_LM, TINY_ENCODER, metrics, train
from support.tickets import ticket_file, tickets

import branchfit
from branchfit import BranchFitError
from branchfit.nn.readout import Readout

TEXTS = [text for text, _ in tickets(6, seed=1)]
HARMS = ("flip", "zero", "truncate")


def harmed(content, harm, draw):
    at = draw.randrange(len(content))
    if harm == "flip":
        return content[:at] + bytes([content[at] ^ 1 << draw.randrange(8)]) + content[at + 1 :]
    if harm == "zero":
        end = draw.randint(at + 1, len(content))
        return content[:at] + bytes(end - at) + content[end:]
    return content[:at]


@contextmanager
def damaged(path, harm, draw):
    whole = path.read_bytes()
    path.write_bytes(harmed(whole, harm, draw))
    yield
    path.write_bytes(whole)


def files_in(folder):
    return sorted(path for path in folder.rglob("*") if path.is_file() and path.stat().st_size)


def probabilities(model):
    return branchfit.load(model, precision="fp32").predict_proba(TEXTS)


@pytest.fixture(scope="module", params=["lstm", "adapter"])
def arguments(request, tmp_path_factory, tiny_lm):
    shared = [f"data.train={ticket_file(tmp_path_factory.mktemp('rows'), 12)}", "data.folds=null", "baselines=[]"]
    shared += ["trainer.max_steps=3", "trainer.validations=1"]
    if request.param == "lstm":
        return [*shared, f"pretrained={tiny_lm}"]
    return [*shared, f"pretrained={pretrained(tmp_path_factory, 'headless')}", "head=hybrid", "schedule=adapter"]


def test_a_models_files(tmp_path, arguments):
    model, draw = train(tmp_path / "run", *arguments) / "model", random.Random(0)
    expected, files = probabilities(model), files_in(model)
    assert len(files) >= 4
    for path in files:
        refused = 0
        for harm in HARMS * 8:
            with damaged(path, harm, draw):
                try:
                    # As when a JSON file loses only its last line end.
                    np.testing.assert_array_equal(probabilities(model), expected)
                except BranchFitError as error:
                    assert path.name in str(error)
                    refused += 1
        assert refused > 16


def test_every_byte_of_a_heads_description_is_checked(tmp_path, tiny_classifier):
    model = shutil.copytree(tiny_classifier / "model", tmp_path / "model")
    path, expected = model / "heads/label.safetensors", probabilities(model)
    whole, loaded = path.read_bytes(), branchfit.load(model)._model
    description = loaded.load_heads()["label"].description
    for at in range(8 + int.from_bytes(whole[:8], "little")):
        path.write_bytes(whole[:at] + bytes([whole[at] ^ 1 << at % 8]) + whole[at + 1 :])
        try:
            heads = loaded.load_heads()
        except BranchFitError as error:
            assert path.name in str(error)
        else:
            assert heads["label"].description == description
            np.testing.assert_array_equal(probabilities(model), expected)


def test_the_caches_files(tmp_path, arguments):
    cache, draw = tmp_path / "cache", random.Random(1)
    expected = probabilities(train(tmp_path / "whole", *arguments, f"cache={cache}"))
    assert any(path.suffix == ".states" for path in files_in(cache))
    for turn, name in enumerate(sorted({path.relative_to(cache) for path in files_in(cache)})):
        # Each file gets one kind of harm, since each costs a run.
        (cache / name).write_bytes(harmed((cache / name).read_bytes(), HARMS[turn % 3], draw))
        run = train(tmp_path / f"run-{turn}", *arguments, f"cache={cache}")
        np.testing.assert_array_equal(probabilities(run), expected, str(name))


@pytest.mark.parametrize("harm", HARMS)
def test_a_cached_tokenizer_and_corpus(tmp_path, harm):
    cache, draw = tmp_path / "cache", random.Random(2)
    arguments = ["stage=pretrain", *TINY_ENCODER, *SHORT_LM, "trainer.max_steps=2", f"cache={cache}"]
    expected = metrics(train(tmp_path / "whole", *arguments))["validation/perplexity"]
    files = [path for path in files_in(cache) if path.name != "checksums.json"]
    assert {path.parts[-3] for path in files} == {"tokenizers", "tokens"}
    # One at a time, since noticing any file of an entry rebuilds the others too.
    for turn, path in enumerate(files):
        whole = path.read_bytes()
        path.write_bytes(harmed(whole, harm, draw))
        assert metrics(train(tmp_path / f"run-{turn}", *arguments))["validation/perplexity"] == expected
        assert path.read_bytes() == whole


@pytest.mark.parametrize("harm", HARMS)
def test_a_runs_checkpoints_scores_and_record(tmp_path, arguments, harm):
    run, draw = train(tmp_path / "run", *arguments), random.Random(3)
    expected, scores = probabilities(run), metrics(run)
    for path in [*files_in(run / "checkpoints"), run / "metrics.json"]:
        path.write_bytes(harmed(path.read_bytes(), harm, draw))
    np.testing.assert_array_equal(probabilities(train(run, *arguments)), expected)
    assert metrics(run)["validation/loss"] == scores["validation/loss"]
    with damaged(run / "run.json", harm, draw), pytest.raises(BranchFitError, match=r"run\.json"):
        train(run, *arguments)


def test_damaged_scores_are_not_given_as_a_models(tmp_path, tiny_classifier):
    run = shutil.copytree(tiny_classifier, tmp_path / "run")
    (run / "metrics.json").write_text(json.dumps(metrics(run) | {"test/accuracy": 0.999}))
    with pytest.raises(BranchFitError, match=r"metrics\.json"):
        _ = branchfit.load(run).scores


def test_an_output_that_is_not_finite_is_no_prediction(tiny_classifier, monkeypatch):
    model = branchfit.load(tiny_classifier)
    monkeypatch.setattr(Readout, "classify", lambda self, vector: torch.full((len(vector), self.outputs), torch.nan))
    for ask in (model.predict, model.predict_proba, lambda texts: model.explain(texts[0])):
        with pytest.raises(BranchFitError, match="not a finite number"):
            ask(TEXTS)
