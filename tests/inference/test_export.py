import base64
import json
import os
import shutil
import subprocess
import sys

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from onnx import numpy_helper
from sentencepiece import SentencePieceProcessor
from support import deployed
from support.deployed import TEXTS, open_model, random_encoder, random_head
from support.encoder_zoo import pretrained, saved
from support.enriched import enrich, random_transformer
from support.exported import HUB_MODEL, assert_answers_alike, assert_predicts_alike, within_tolerance
from support.runs import ROOT

import branchfit
import branchfit_runtime
from branchfit.data.batches import length_mask
from branchfit.features import compute
from branchfit.inference.export import file as export
from branchfit.inference.export.operators import OPERATORS
from branchfit.inference.export.terms import OnnxTerms
from branchfit.inference.export.writer import weight_names
from branchfit.nn.encoders.bilstm import BiLstmSpec
from branchfit.nn.terms import LinearTerms, ngram_keys

# The graph is traced on two texts of 7 and 4 tokens.
BATCHES = [[1], [2, 1, 3], [700], [300, 5, 64, 257, 1]]
TWO_FIELDS = [{"title": title, "body": body} for title, body in zip(TEXTS, reversed(TEXTS), strict=True)]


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


def explained_without_torch(path, text):
    script = """
import json, sys, branchfit_runtime
print(json.dumps(branchfit_runtime.load(sys.argv[1]).explain(sys.argv[2]).to_dict()))
assert not {"torch", "transformers", "branchfit", "onnx"} & sys.modules.keys()
"""
    variables = os.environ | {"PYTHONPATH": str(ROOT / "runtime/src")}
    return json.loads(subprocess.check_output([sys.executable, "-c", script, path, text], env=variables))


def exported(folder):
    export.export_onnx(open_model(folder), None, folder / "model.onnx")
    return folder / "model.onnx"


def test_the_file_alone_predicts_as_a_trained_model_does(monkeypatch, tmp_path, tiny_classifier, branchfit_cli):
    out = tmp_path / "moved (1).onnx"
    code, printed, messages = branchfit_cli("export", tiny_classifier, out)
    assert (code, printed, len(messages.splitlines())) == (0, "", 1), messages
    assert list(tmp_path.iterdir()) == [out]
    written, graph = out.read_bytes(), onnx.load(out)
    onnx.checker.check_model(graph)
    reader = base64.b64decode(next(entry.value for entry in graph.metadata_props if entry.key == "head.onnx"))
    assert b"graphs.py" not in written + reader
    model = branchfit.load(tiny_classifier, precision="fp32")
    labels, probabilities = run_without_branchfit(out, TEXTS)
    assert labels == model.labels
    np.testing.assert_allclose(probabilities, model.predict_proba(TEXTS), rtol=0, atol=1e-4)
    assert_answers_alike(branchfit_runtime.load(out), model, TEXTS)

    # Tracing is slow, so these graphs also stand in for ones that do not match their model.
    monkeypatch.setattr(export, "classifier_graph", lambda _: graph)
    monkeypatch.setattr(export, "head_graph", lambda _: onnx.load_from_string(reader))
    other = shutil.copytree(tiny_classifier / "model", tmp_path / "other")
    shutil.rmtree(other / "heads")
    random_head(other, "head")
    code, _, error = branchfit_cli("export", other, out)
    assert (code, out.read_bytes()) == (1, written)
    assert "differ from the model's" in error


@pytest.mark.slow
@pytest.mark.parametrize(
    ("encoder", "layers", "head", "task", "added"),
    [
        ("pair", {"kind": "mix", "index": [1, 3]}, {"kind": "concat"}, "multi_label", {"ngrams": 7}),
        ("backward", {"index": [1], "cells": True}, {"kind": "self_attention", "rows": 3}, "regression", {}),
        ("bilstm", {"kind": "concat", "cells": True}, {"kind": "hybrid", "att": None}, "multi_label", {"ngrams": 0}),
    ],
)
def test_an_lstm_matches_at_other_lengths_and_batch_sizes(tmp_path, monkeypatch, encoder, layers, head, task, added):
    monkeypatch.setitem(deployed.ENCODERS, "bilstm", BiLstmSpec(embedding=12, hidden=10, layers=2))
    labels, text = ("value",) if task == "regression" else ("c", "a", "b"), ["title", "body"]
    folder = random_encoder(tmp_path, encoder)
    enrich(random_head(folder, "head", labels, task=task, layers=layers, head=head, text=text), **added)
    model, out = open_model(folder), exported(folder)
    session, readout = onnxruntime.InferenceSession(out), model.load_heads()["head"].readout
    assert [part.shape for part in session.get_inputs()] == [["batch", "tokens"]] * 2
    for lengths in BATCHES:
        mask = length_mask(lengths)
        ids = torch.randint(len(model.tokenizer.vocabulary), mask.shape)
        wanted = readout.classify(readout.pool(model.encoder(ids, mask, readout.selection), mask, ids).vector)
        logits, *probabilities = session.run(None, {"ids": ids.numpy(), "mask": mask.numpy()})
        np.testing.assert_allclose(logits, wanted, rtol=0, atol=1e-4)
        np.testing.assert_allclose(probabilities, [] if task == "regression" else [wanted.sigmoid()], rtol=0, atol=1e-4)
    assert np.ptp(logits, axis=0).max() > 0.05
    assert_answers_alike(branchfit_runtime.load(out), branchfit.load(folder, precision="fp32"), TWO_FIELDS)


@pytest.mark.slow
def test_a_hybrid_head_with_an_adapter_matches_on_texts_of_many_windows(tmp_path):
    shutil.copytree(HUB_MODEL / "encoder", tmp_path / "encoder")
    head = {"kind": "hybrid", "att": [4], "agg": [4, 3], "last_token": True}
    path = random_head(tmp_path, "head", ("c", "a", "b"), head=head, layers={"index": [2]}, text=["title", "body"])
    enrich(path, ngrams=128, adapter=True)
    out = exported(tmp_path)
    assert_answers_alike(branchfit_runtime.load(out), branchfit.load(tmp_path, precision="fp32"), TWO_FIELDS)
    # Two of the four layers, the head's attention and the probabilities.
    assert [node.op_type for node in onnx.load(out).graph.node].count("Softmax") == 4


@pytest.mark.slow
@pytest.mark.skipif(not compute.Compute.choose("cpu").tries_int8, reason="it needs an x86 CPU with AVX2")
@pytest.mark.parametrize(
    ("architecture", "layers", "adapter"),
    [("headless", {}, True), ("masked", {"kind": "concat", "index": [1, 3]}, False)],
)
def test_a_head_that_learned_in_int8_keeps_its_answers(
    tmp_path, tmp_path_factory, monkeypatch, branchfit_cli, architecture, layers, adapter
):
    # Random weights suit int8 less than trained ones do.
    monkeypatch.setattr(compute, "_MOST_INT8_ERROR", 1)
    random_transformer(tmp_path, tmp_path_factory, architecture)
    path = random_head(tmp_path, "head", ("c", "a", "b"), head={"kind": "hybrid"}, layers=layers, emoji_names=True)
    enrich(path, ngrams=128, adapter=adapter, int8=True)
    out = tmp_path / "model.onnx"
    code, _, messages = branchfit_cli("export", tmp_path, out)
    assert code == 0, messages
    onnx.checker.check_model(out)
    model, in_floats = (branchfit.load(tmp_path, device="cpu", precision=precision) for precision in ("auto", "fp32"))
    assert np.abs(model.predict_proba(TEXTS) - in_floats.predict_proba(TEXTS)).max() > 5e-4
    runtime = branchfit_runtime.load(out)
    assert_answers_alike(runtime, model, TEXTS)
    assert_predicts_alike(runtime, model, ["😍😍😍", "🤮🤮🤮", "the film😍", "the film🤮"])
    # Without their names, both would be the unknown token.
    assert np.ptp(runtime.predict_proba(["😍😍😍", "🤮🤮🤮"]), axis=0).max() > 1e-3
    assert [word.text for word in runtime.explain("the film🤮").words] == ["the", "film", "🤮"]
    assert explained_without_torch(out, TEXTS[0])["words"] == within_tolerance(
        model.explain(TEXTS[0]).to_dict()["words"]
    )
    assert export.open_to_export(tmp_path, "fp32").compute.precision == "fp32"


@pytest.mark.slow
def test_a_taxonomy_holds_its_encoder_once(tmp_path, tmp_path_factory, monkeypatch):
    monkeypatch.setattr(compute, "_MOST_INT8_ERROR", 1)
    random_transformer(tmp_path, tmp_path_factory, "headless")
    taxonomy = {"levels": ("topic", "kind"), "paths": [("a", "a1"), ("a", "a2"), ("b", "b1")], "rows": [5, 5, 5]}
    for seed, (level, labels) in enumerate([("topic", ("a", "b")), ("kind", ("a1", "a2", "b1"))]):
        path = random_head(tmp_path, level, labels, seed, label=[level], taxonomy=taxonomy, layers={"index": [2]})
        enrich(path, adapter=True, int8=True)
    out = tmp_path / "model.onnx"
    export.export_onnx(export.open_to_export(tmp_path, "auto"), "kind", out)
    runtime, model = branchfit_runtime.load(out), branchfit.load(tmp_path, "kind", device="cpu")
    assert_answers_alike(runtime, model, TEXTS)
    assert runtime.predict_heads(TEXTS) == branchfit.load(tmp_path, device="cpu").predict_heads(TEXTS)
    host = onnx.load(out)
    [attached] = [entry.value for entry in host.metadata_props if entry.key == "level-0.onnx"]
    level = onnx.load_from_string(base64.b64decode(attached))
    assert weight_names(host).keys().isdisjoint(weight_names(level))


@pytest.mark.parametrize("known", [0, 1, 15, 16, 17, 255, 256, 5000])
def test_the_written_out_search_finds_every_ngram(known):
    ids = torch.randint(100, (8, 1000), generator=torch.Generator().manual_seed(0))
    mask = length_mask([1000] + [900] * 7)
    keys = ngram_keys(ids, mask)
    present = keys.unique()[1:]
    terms = LinearTerms(width=2, outputs=2)
    terms.add_ngrams(present[torch.randperm(len(present))[:known]], torch.ones(min(known, len(present)), 2))
    place_of = {key: place for place, key in enumerate(terms.keys.tolist())}
    expected = [place_of.get(key, len(place_of)) for key in keys.flatten().tolist()]
    assert OnnxTerms(terms).places(ids, mask).flatten().tolist() == expected


@pytest.mark.slow
@pytest.mark.parametrize(
    ("architecture", "task", "head", "layers"),
    [
        ("masked", "multi_label", {"kind": "branching", "last_token": True}, {"index": [1]}),
        ("mpnet", "regression", {"kind": "hybrid"}, {"index": [1], "standardise": False}),
        ("modernbert", "single_label", {"kind": "hybrid"}, {"kind": "mix", "index": [1, 2]}),
        ("grouped", "single_label", {"kind": "branching", "att": None, "agg": []}, {"index": [1]}),
    ],
)
def test_the_runtime_gives_the_same_relevance(tmp_path, tmp_path_factory, architecture, task, head, layers):
    """With linear terms on any head, as an update leaves them."""
    labels = ("value",) if task == "regression" else tuple("abcdef")
    random_transformer(tmp_path, tmp_path_factory, architecture)
    path = random_head(tmp_path, "head", labels, task=task, head=head, layers=layers, text=["title", "body"])
    enrich(path, ngrams=128, adapter=True)
    out = exported(tmp_path)
    runtime, model = branchfit_runtime.load(out), branchfit.load(tmp_path, precision="fp32")
    assert_answers_alike(runtime, model, TWO_FIELDS)
    assert runtime.explain(TWO_FIELDS[0], labels).to_dict()["words"] == within_tolerance(
        model.explain(TWO_FIELDS[0], labels).to_dict()["words"]
    )
    # The encoder's matrices are in the file once.
    backward = onnx.load(out).training_info[0].algorithm
    repeated = {numpy_helper.to_array(weight).tobytes() for weight in backward.initializer}
    for name, weight in open_model(tmp_path).saved.weights().items():
        assert weight.ndim != 2 or weight.numpy().tobytes() not in repeated, name


@pytest.mark.slow
def test_a_file_whose_way_back_is_unknown_predicts_and_refuses_to_explain(tmp_path, monkeypatch, caplog):
    shutil.copytree(HUB_MODEL / "encoder", tmp_path / "encoder")
    random_head(tmp_path, "head", layers={"index": [1]})
    monkeypatch.delitem(OPERATORS, "bmm")
    runtime = branchfit_runtime.load(exported(tmp_path))
    assert "predict but not explain" in caplog.text and "aten.bmm" in caplog.text
    assert_predicts_alike(runtime, branchfit.load(tmp_path, precision="fp32"), TEXTS)
    with pytest.raises(branchfit_runtime.BranchFitError, match="explain with BranchFiT itself"):
        runtime.explain("A film.")


@pytest.mark.slow
def test_a_causal_model_gives_values_too_large_for_fp32(tmp_path, tmp_path_factory):
    saved(pretrained(tmp_path_factory, "causal"), "tokenizer.prefix=the film: ").copy_to(tmp_path / "encoder")
    head, layers = {"kind": "self_attention", "rows": 2, "att_width": 4}, {"kind": "mix", "index": [1, 4]}
    enrich(random_head(tmp_path, "head", ("value",), task="regression", head=head, layers=layers), origin=1.7e9)
    model = branchfit_runtime.load(exported(tmp_path))
    assert_answers_alike(model, branchfit.load(tmp_path, precision="fp32"), [*TEXTS, "<|end|> half \ud83d"])
    assert model.predict([""]) == pytest.approx([1.7e9], abs=100)


def test_what_cannot_be_exported_is_named(tmp_path, monkeypatch, branchfit_cli):
    two, out = random_encoder(tmp_path / "b"), tmp_path / "model.onnx"
    for name in "xy":
        random_head(two, name)
    monkeypatch.setattr(export, "_MOST_BYTES", 1000)
    refusals = {
        "one ONNX file holds 1.0 kB": (two, out, "--head", "x"),
        "--head NAME": (two, out),
        "no head 'z'": (two, out, "--head", "z"),
        "not the name of an ONNX file": (two, two / "encoder/encoder.json"),
    }
    for cause, arguments in refusals.items():
        code, _, error = branchfit_cli("export", *arguments)
        assert (code, len(error.splitlines())) == (1, 1)
        assert cause in error
    assert not out.exists()
