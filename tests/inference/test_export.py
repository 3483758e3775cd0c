import base64
import json

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from sentencepiece import SentencePieceProcessor
from support.deployed import TEXTS, open_model, random_encoder, random_head

import branchfit
from branchfit.data.batches import length_mask
from branchfit.inference import export

# The graph is traced on two texts of 7 and 4 tokens.
BATCHES = [[1], [2, 1, 3], [700], [300, 5, 64, 257, 1]]


def run_without_branchfit(path, texts):
    """The example in docs/export.md."""
    session = onnxruntime.InferenceSession(path)
    metadata = session.get_modelmeta().custom_metadata_map
    labels = json.loads(metadata["branchfit"])["task"]["labels"]
    tokenizer = SentencePieceProcessor(model_proto=base64.b64decode(metadata["tokenizer.model"]))
    rows = tokenizer.encode(texts, add_bos=True)
    mask = np.arange(max(map(len, rows))) < np.array([[len(row)] for row in rows])
    ids = np.zeros(mask.shape, np.int64)
    ids[mask] = np.concatenate(rows)
    [probabilities] = session.run(["probabilities"], {"ids": ids, "mask": mask})
    return labels, probabilities


def test_the_file_alone_predicts_as_a_trained_model_does(monkeypatch, tmp_path, tiny_classifier, branchfit_cli):
    out = tmp_path / "moved (1).onnx"
    code, printed, messages = branchfit_cli("export", tiny_classifier, out)
    assert (code, printed, len(messages.splitlines())) == (0, "", 1), messages
    assert list(tmp_path.iterdir()) == [out]
    assert b"export_graph.py" not in out.read_bytes()
    model = branchfit.load(tiny_classifier, precision="fp32")
    labels, probabilities = run_without_branchfit(out, TEXTS)
    assert labels == model.labels
    np.testing.assert_allclose(probabilities, model.predict_proba(TEXTS), rtol=0, atol=1e-4)

    # Tracing is slow, so this graph also stands in for one that does not match its model.
    written = out.read_bytes()
    monkeypatch.setattr(export, "_traced", lambda *_: onnx.load(out))
    other = random_encoder(tmp_path / "other")
    random_head(other, "head")
    code, _, error = branchfit_cli("export", other, out)
    assert (code, out.read_bytes()) == (1, written)
    assert "differ from the model's" in error


@pytest.mark.parametrize(
    ("encoder", "layers", "head", "task"),
    [
        ("pair", {"kind": "mix", "index": [1, 3]}, {"kind": "concat"}, "multi_label"),
        ("backward", {"index": [1], "cells": True}, {"kind": "self_attention", "rows": 3}, "regression"),
    ],
)
def test_onnx_runtime_matches_at_other_lengths_and_batch_sizes(tmp_path, encoder, layers, head, task):
    labels = ("value",) if task == "regression" else ("a", "b", "c")
    random_head(random_encoder(tmp_path, encoder), "head", labels, task=task, layers=layers, head=head)
    model, out = open_model(tmp_path), tmp_path / "model.onnx"
    export.export_onnx(model, None, out)
    session, readout = onnxruntime.InferenceSession(out), model.load_heads()["head"].readout
    assert [part.shape for part in session.get_inputs()] == [["batch", "tokens"]] * 2
    for lengths in BATCHES:
        mask = length_mask(lengths)
        ids = torch.randint(len(model.tokenizer.vocabulary), mask.shape)
        wanted = readout.classify(readout.pool(model.encoder(ids, mask, readout.selection), mask).vector)
        logits, *probabilities = session.run(None, {"ids": ids.numpy(), "mask": mask.numpy()})
        np.testing.assert_allclose(logits, wanted, rtol=0, atol=1e-4)
        np.testing.assert_allclose(probabilities, [] if task == "regression" else [wanted.sigmoid()], rtol=0, atol=1e-4)
    assert np.ptp(logits, axis=0).max() > 0.05


def test_what_cannot_be_exported_is_named(tmp_path, branchfit_cli):
    other, two = random_encoder(tmp_path / "a", "bilstm"), random_encoder(tmp_path / "b")
    for folder, name in [(other, "x"), (two, "x"), (two, "y")]:
        random_head(folder, name)
    out = tmp_path / "model.onnx"
    refusals = {
        "this encoder is 'bilstm'": (other, out),
        "--head NAME": (two, out),
        "no head 'z'": (two, out, "--head", "z"),
        "not the name of an ONNX file": (two, two / "encoder/encoder.json"),
    }
    for cause, arguments in refusals.items():
        code, _, error = branchfit_cli("export", *arguments)
        assert (code, len(error.splitlines())) == (1, 1)
        assert cause in error
    assert not out.exists()
