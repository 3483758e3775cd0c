"""What release 0.1 stored opens, whole, and what it left unfinished goes on from there."""

import json
import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import branchfit

RELEASE = Path(__file__).resolve().parent / "release-0.1"
EXPECTED = json.loads((RELEASE / "expected.json").read_bytes())
TEXTS, UNFINISHED = EXPECTED["texts"], EXPECTED["unfinished"]


@pytest.fixture(autouse=True)
def in_a_copy(tmp_path, monkeypatch):
    """The stored runs name their inputs by relative paths, some of which lead into `format-1`."""
    shutil.copytree(RELEASE.with_name("format-1"), tmp_path / "format-1")
    monkeypatch.chdir(shutil.copytree(RELEASE, tmp_path / RELEASE.name))


def read(path):
    return json.loads(Path(path).read_bytes())


def assert_answers_as(name, folder):
    model, expected = branchfit.load(folder, device="cpu", precision="fp32"), EXPECTED["models"][name]
    logits = [list(model.explain(text).logits.values()) for text in TEXTS]
    np.testing.assert_allclose(logits, expected["logits"], atol=1e-4)
    assert model.predict(TEXTS) == expected["decided"]


def resume(branchfit_cli, name):
    """Run the interrupted command again, and check that it ends where the release did."""
    expected, out = UNFINISHED[name], Path(f"unfinished-{name}")
    code, _, messages = branchfit_cli(*expected["command"].split())
    assert code == 0, messages
    assert f"Resuming at step {expected['step']} " in messages
    found = {path.parent.relative_to(out).as_posix(): read(path) for path in out.rglob("metrics.json")}
    losses = {folder: scores["validation/loss"] for folder, scores in found.items()}
    # The runs have no dropout, and are so short that a looser bound would pass one that lost its weights.
    assert losses == pytest.approx(expected["losses"], abs=2e-4)
    assert found[min(found)].keys() >= set(expected["metrics"])


def test_a_hub_model_gives_its_logits_without_its_source():
    shutil.rmtree("hub-source")
    assert_answers_as("hub", "hub")


def test_a_head_still_fits_the_hub_model_when_that_is_fetched_again(branchfit_cli):
    settings = ["data.train=test.csv", "data.folds=null", "baselines=[]", "trainer.max_steps=1", "save.report=false"]
    code, _, messages = branchfit_cli("train", "pretrained=hf:hub-source", "out=again", *settings)
    assert code == 0, messages
    shutil.copytree("hub/heads", "again/model/heads", dirs_exist_ok=True)
    assert_answers_as("hub", "again")


@pytest.mark.parametrize("name", ["fastai-pieces", "fastai-words"])
def test_a_model_imported_from_fastai_gives_its_logits(name):
    if name == "fastai-words":
        pytest.importorskip("spacy")
    assert_answers_as(name, name)


@pytest.mark.parametrize(
    ("name", "flags"),
    [
        ("fastai-pieces", "--spm fastai-pieces/encoder/tokenizer.model --rules v1 --direction forward"),
        ("fastai-words", "--vocab vocab.pkl --rules v2 --language en"),
    ],
)
def test_a_head_still_fits_the_fastai_model_when_that_is_imported_again(branchfit_cli, name, flags):
    if name == "fastai-words":
        pytest.importorskip("spacy")
    Path("source").mkdir()
    torch.save(load_file(f"{name}.safetensors"), "source/lm.pth")
    Path("vocab.pkl").write_bytes(pickle.dumps(read("fastai-words.json")))
    code, _, messages = branchfit_cli("import-fastai", "source", "again", *flags.split())
    assert code == 0, messages
    shutil.copytree(f"{name}/heads", "again/heads", dirs_exist_ok=True)
    assert_answers_as(name, "again")


def test_a_self_trained_head_gives_its_logits():
    shutil.copytree("../format-1/lstm/encoder", "self-trained/encoder")
    assert_answers_as("self-trained", "self-trained")


def test_self_training_resumes_inside_a_round(branchfit_cli):
    resume(branchfit_cli, "self-training")
    shutil.copytree("../format-1/lstm/encoder", "unfinished-self-training/model/encoder")
    model = branchfit.load("unfinished-self-training", device="cpu", precision="fp32")
    logits = [list(model.explain(text).logits.values()) for text in TEXTS]
    # The stored head is that of the same run, unbroken.
    np.testing.assert_allclose(logits, EXPECTED["models"]["self-trained"]["logits"], atol=2e-3)


@pytest.mark.parametrize("name", ["gist", "imitation", "hub-lm"])
def test_a_language_model_run_resumes(branchfit_cli, name):
    resume(branchfit_cli, name)


@pytest.mark.parametrize(("name", "run"), [("sweep", "trial-001-86e004"), ("comparison", "runs/classifier-e26f26c292")])
def test_a_run_of_a_sweep_or_a_comparison_resumes_when_out_names_it(branchfit_cli, name, run):
    out, expected = Path(f"unfinished-{name}", run), UNFINISHED[name]
    code, _, messages = branchfit_cli("train", f"out={out}")
    assert code == 0, messages
    assert f"Resuming at step {expected['step']} " in messages
    assert read(out / "metrics.json")["validation/loss"] == pytest.approx(expected["losses"][run], abs=2e-4)
