"""What release 0.2 stored opens, whole, and answers as it did."""

import json
import re
import shutil
import subprocess
import sys
import threading
from contextlib import contextmanager
from pathlib import Path

import httpx
import numpy as np
import pytest
from support.deployed import PATIENCE
from support.exported import within_tolerance
from support.feedback import learned, predicted, state

import branchfit
import branchfit_runtime
from branchfit.labelling.pool import TextFile, text_key
from branchfit.labelling.project import Project

RELEASE = Path(__file__).resolve().parent / "release-0.2"
EXPECTED = json.loads((RELEASE / "expected.json").read_bytes())
TEXTS = EXPECTED["texts"]
TOKEN = "for-the-tests"


@pytest.fixture(autouse=True)
def in_a_copy(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(RELEASE, tmp_path / RELEASE.name))


def load(folder):
    return branchfit.load(folder, device="cpu", precision="fp32")


def assert_predicts_as(model, name):
    expected = EXPECTED["models"][name]
    assert model.labels == expected["labels"]
    assert model.predict(TEXTS) == expected["decided"]
    np.testing.assert_allclose(model.predict_proba(TEXTS), expected["probabilities"], rtol=0, atol=1e-4)


@pytest.mark.parametrize("name", EXPECTED["models"])
def test_a_model_gives_its_predictions(name):
    model = load(name)
    expected = EXPECTED["models"][name]
    assert_predicts_as(model, name)
    np.testing.assert_allclose(model.embed(TEXTS), expected["embeddings"], rtol=0, atol=1e-4)
    np.testing.assert_allclose(model.novelty(TEXTS), expected["novelty"], rtol=1e-2, atol=1e-2)
    assert model.scores == expected["scores"]


@pytest.mark.parametrize("name", EXPECTED["models"])
def test_contributions_add_up_to_the_logits_that_a_model_had(name):
    """How they are shared among the tokens may improve."""
    model = load(name)
    for text, logits in zip(TEXTS, EXPECTED["models"][name]["logits"], strict=True):
        explanation = model.explain(text, model.labels)
        totals = [
            explanation.bias[label] + sum(token.contributions[label] for token in explanation.tokens)
            for label in model.labels
        ]
        assert totals == pytest.approx(logits, abs=1e-4, rel=1e-5)
        assert list(explanation.logits.values()) == pytest.approx(logits, abs=1e-4, rel=1e-5)


@pytest.mark.parametrize("name", ["fitted", "updated", "first-token"])
def test_a_model_is_saved_again_unchanged(name):
    load(name).save("again")
    assert_predicts_as(load("again"), name)


@pytest.mark.parametrize("name", ["fitted", "updated"])
def test_a_model_still_learns_corrections(branchfit_cli, name):
    Path("more.csv").write_text("text,label\nreset my password,access\nmy password is wrong,access\n")
    code, _, messages = branchfit_cli("update", name, "more.csv", "--out", "newer")
    assert code == 0, messages
    assert load("newer").labels == [*EXPECTED["models"][name]["labels"], "access"]


def test_a_head_still_fits_its_hub_model_when_that_is_fetched_again(branchfit_cli):
    settings = ["data.train=tickets.csv", "data.folds=null", "baselines=[]", "trainer.max_steps=1", "save.report=false"]
    code, _, messages = branchfit_cli("train", "pretrained=hf:hub-source", "out=again", *settings)
    assert code == 0, messages
    shutil.copytree("fitted/model/heads", "again/model/heads", dirs_exist_ok=True)
    assert_predicts_as(load("again"), "fitted")


def test_an_exported_file_gives_its_predictions_and_its_contributions():
    exported = branchfit_runtime.load("exported.onnx", threads=1)
    assert_predicts_as(exported, "fitted")
    for text, expected in zip(TEXTS, EXPECTED["exported"], strict=False):
        explanation = exported.explain(text).to_dict()
        for key in ("logits", "bias", "tokens"):
            assert explanation[key] == within_tolerance(expected[key])


@pytest.mark.parametrize("name", EXPECTED["projects"])
def test_a_labelling_project_keeps_its_classes_labels_and_skipped_rows(name):
    expected = EXPECTED["projects"][name]
    file = TextFile(f"{name}/texts.csv", task=expected["task"])
    # A migration must leave what the next start can open too.
    for _ in range(2):
        with Project.open(Path(name, "project")) as project:
            pool = project.take_up(file, {})
            labels = project.labels
        assert list(labels.classes.items()) == list(expected["classes"].items())
        assert list(labels.by_key) == [text_key((text,)) for text in expected["labels"]]
        for label, wanted in zip(labels.by_key.values(), expected["labels"].values(), strict=True):
            assert {field: getattr(label, field) for field in wanted} == wanted
        assert list(labels.skipped) == [text_key((text,)) for text in expected["skipped"]]
        unlabelled = [text for (text,) in pool.documents if text_key((text,)) not in labels.by_key]
        assert sorted(unlabelled) == sorted(expected["unlabelled"])


@contextmanager
def learning_service():
    options = f"--learn learn --host 127.0.0.1 --port 0 --token {TOKEN} --device cpu --precision fp32 --threads 1"
    command = [sys.executable, "-m", "branchfit", "serve", "fitted", *options.split()]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        # Ends the wait for a line that never comes.
        deadline = threading.Timer(PATIENCE, server.kill)
        deadline.start()
        try:
            address = next(filter(None, (re.search(r"http://127\.0\.0\.1:\d+", line) for line in server.stderr)))[0]
            headers = {"Authorization": f"Bearer {TOKEN}"}
            with httpx.Client(base_url=address, headers=headers, timeout=PATIENCE, trust_env=False) as client:
                yield client
        finally:
            server.terminate()
            server.wait()
            deadline.cancel()


def assert_serves_as_it_did(client, head):
    expected = EXPECTED["learned"][head]
    status = state(client, head)
    assert [status[key] for key in ("base", "version", "pending", "error")] == [
        expected["state"][key] for key in ("base", "version", "pending", "error")
    ]
    for version, wanted in zip(status["versions"], expected["state"]["versions"], strict=True):
        assert version.items() >= wanted.items()
    for prediction, wanted in zip(predicted(client, head, TEXTS), expected["predictions"], strict=True):
        assert {key: prediction[key] for key in wanted} == within_tolerance(wanted)


def test_a_learn_folder_serves_its_versions_and_goes_on_learning():
    with learning_service() as client:
        for head in EXPECTED["learned"]:
            assert_serves_as_it_did(client, head)
        newest = learned(client, "bob", ["the money is gone"], ["billing"], None)["versions"][-1]
        assert (newest["version"], newest["corrections"] + newest["left_out"]) == (2, 7)
        # By now, a service that took their base for another would have refitted these too.
        for head in ("label", "ann"):
            assert_serves_as_it_did(client, head)
