"""A transformer's contributions, on tiny random models of each architecture."""

import json
import pickle
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from support.deployed import TEXTS, open_model, random_head, served
from support.encoder_zoo import WINDOW
from support.enriched import enrich, random_transformer
from support.exported import assert_adds_up, within_tolerance

import branchfit
from branchfit.features import relevance as relevance_module
from branchfit.features.relevance import relevance
from branchfit.inference import relevance as explaining
from branchfit.inference.relevance import predict_with_totals
from branchfit.nn.readout import Totals
from branchfit.nn.relevance import Linearised, activation

LABELS = tuple("abcdef")
HYBRID = {"kind": "hybrid", "att": [4], "agg": [6, 5]}
DOCUMENTS = [(text,) for text in TEXTS[4:]]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = random_transformer(tmp_path_factory.mktemp("bert"), tmp_path_factory, "headless")
    enrich(random_head(folder, "head", LABELS, head=HYBRID), ngrams=128, adapter=True)
    return folder


@pytest.fixture(scope="module")
def model(folder):
    return branchfit.load(folder, precision="fp32")


def contributions(explanation, label):
    return [token.contributions[label] for token in explanation.tokens]


@pytest.mark.parametrize(
    ("architecture", "head", "layers"),
    [
        ("headless", HYBRID, {}),
        ("masked", {"kind": "branching", "last_token": True}, {"kind": "concat", "index": [1, 3]}),
        ("mpnet", HYBRID, {"standardise": False}),
        ("modernbert", HYBRID, {"kind": "mix"}),
        ("causal", {"kind": "branching", "att": None, "agg": []}, {"index": [2]}),
        ("grouped", HYBRID | {"last_token": True}, {}),
        ("gpt2", HYBRID, {}),
    ],
)
def test_all_relevance_and_the_heads_constant_add_up_to_the_logits(
    tmp_path, tmp_path_factory, architecture, head, layers
):
    """With the markers' shares, and so without the help of a bias that takes whatever is left."""
    random_transformer(tmp_path, tmp_path_factory, architecture)
    enrich(random_head(tmp_path, "head", LABELS[:3], head=head, layers=layers), ngrams=128, adapter=True)
    model = open_model(tmp_path)
    heads = model.load_heads()
    readout = heads["head"].readout
    states = model.states(model.tokenizer.encode(DOCUMENTS), heads.values())
    assert states.lengths.min() < WINDOW < states.lengths.max() / 3
    _, totals = zip(*predict_with_totals(states, model.compute, readout), strict=True)
    totals = Totals(*map(torch.cat, zip(*totals, strict=True)))
    results = relevance(
        model.torch_encoder(), readout, states.tokens, totals, torch.eye(3).expand(len(DOCUMENTS), 3, 3)
    )

    batch = states([0])
    constant = batch.attribute(readout, batch.pool(readout)).bias
    logits = model.logits(DOCUMENTS, heads)["head"]
    assert logits.std(0).min() > 0.02
    summed = torch.stack([result.contributions.sum(0) for result in results])
    np.testing.assert_allclose(summed + constant, logits, rtol=0, atol=1e-4)


def test_a_token_is_credited_with_what_attention_takes_from_it():
    values = torch.tensor([[[2.0], [-3.0], [5.0]]])
    presence = torch.ones(1, 3, requires_grad=True)
    with Linearised(presence):
        embedded = torch.nn.functional.embedding(torch.tensor([[0, 1, 2]]), values[0])
        weights = (embedded @ embedded.mT / 10).softmax(-1)
        first_state = activation(torch.tanh, weights @ embedded)[0, 0, 0]
    [shares] = torch.autograd.grad(first_state, presence)[0]
    taken = weights[0, 0] * values[0, :, 0]
    torch.testing.assert_close(shares, taken * taken.sum().tanh() / taken.sum())


@pytest.mark.parametrize("precision", ["fp32", "bf16", "int8"])
def test_words_add_up_to_the_logits_that_predict_in_any_precision(folder, precision):
    model = branchfit.load(folder, precision=precision)
    for text in TEXTS[5:]:
        explanation = model.explain(text)
        assert_adds_up(explanation)
        assert list(explanation.prediction["probabilities"].values()) == model.predict_proba([text])[0].tolist()
        assert explanation.starting_point == pytest.approx(explanation.bias)
        assert sum(token.weight for token in explanation.tokens) == pytest.approx(1)


def test_the_likeliest_are_explained_and_any_that_is_asked_for(folder, model, branchfit_cli):
    usual, whole = model.explain(TEXTS[0]), model.explain(TEXTS[0], LABELS)
    ranked = sorted(LABELS, key=usual.logits.get, reverse=True)
    assert (list(usual.bias), tuple(whole.bias), tuple(usual.logits)) == (sorted(ranked[:3]), LABELS, LABELS)
    # The last label needs no pass of its own when all are explained.
    for label in (ranked[-1], LABELS[-1]):
        asked = model.explain(TEXTS[0], label=label)
        assert set(asked.bias) == {*ranked[:3], label}
        np.testing.assert_allclose(contributions(asked, label), contributions(whole, label), atol=1e-4)
    printed = branchfit_cli("explain", folder, TEXTS[0], "--json", "--label", ranked[-1], "--label", ranked[-2])[1]
    assert set(json.loads(printed)["words"][0]["contributions"]) == set(LABELS) - {ranked[3]}
    with pytest.raises(branchfit.BranchFitError, match="no label 'z': choose from 'a'"):
        model.explain(TEXTS[0], "z")


def test_every_given_label_of_several_is_explained(tmp_path, folder):
    shutil.copytree(folder / "encoder", tmp_path / "encoder")
    enrich(random_head(tmp_path, "tags", LABELS, task="multi_label"), threshold=1e-6)
    explanation = branchfit.load(tmp_path).explain(TEXTS[0])
    assert (tuple(explanation.bias), explanation.threshold) == (LABELS, 1e-6)
    assert_adds_up(explanation)


def test_an_explanation_is_the_same_in_a_batch_in_threads_and_in_inference_mode(folder, model):
    alone = [model.explain(text).to_dict() for text in TEXTS[4:]]
    opened = open_model(folder)
    together = opened.explain(DOCUMENTS, opened.load_heads())["head"]
    assert [explanation.to_dict() for explanation in together] == within_tolerance(alone)
    fresh = branchfit.load(folder, precision="fp32")
    with ThreadPoolExecutor(4) as threads:
        in_threads = threads.map(torch.inference_mode()(fresh.explain), TEXTS[4:])
    assert [explanation.to_dict() for explanation in in_threads] == within_tolerance(alone)
    assert pickle.loads(pickle.dumps(together[0])) == together[0]


def test_a_long_text_is_read_in_parts_to_the_same_result(monkeypatch, model):
    whole, sizes = model.explain(TEXTS[-1]).to_dict(), []
    window_relevance = relevance_module.window_relevance

    def counting(encoder, readout, ids, *rest):
        sizes.append(ids.numel())
        return window_relevance(encoder, readout, ids, *rest)

    monkeypatch.setattr(explaining, "TOKEN_BUDGET", WINDOW)
    monkeypatch.setattr("branchfit.nn.encoders.compiled.PART_TOKENS", WINDOW)
    monkeypatch.setattr(relevance_module, "_TOKENS_A_PASS", WINDOW)
    monkeypatch.setattr(relevance_module, "_TOKENS_BACK", WINDOW)
    monkeypatch.setattr(relevance_module, "window_relevance", counting)
    assert model.explain(TEXTS[-1]).to_dict() == within_tolerance(whole)
    assert len(sizes) > 5 and max(sizes) <= WINDOW


def test_the_service_explains_as_python_does(folder, model):
    with served(folder) as client:
        answer = client.post("/explain", json={"texts": TEXTS[4:]}).json()["explanations"]
        assert client.post("/explain", json={"texts": []}).json() == {"explanations": []}
    wanted = [model.explain(text).to_dict() for text in TEXTS[4:]]
    assert [row["words"] for row in answer] == within_tolerance([row["words"] for row in wanted])


def test_the_service_explains_the_labels_that_are_asked_for(tmp_path, folder, model):
    random_head(shutil.copytree(folder, tmp_path, dirs_exist_ok=True), "other", ("x", "y"))
    logits = model.explain(TEXTS[0]).logits
    ranked = sorted(LABELS, key=logits.get, reverse=True)
    with served(tmp_path) as client:

        def post(label, route="/explain"):
            return client.post(route, json={"texts": TEXTS[:1], "heads": ["head", "other"], "label": label})

        for label in (None, ranked[-1], ranked[-2:]):
            [answer] = post(label).json()["explanations"]
            assert answer["heads"]["head"]["words"] == within_tolerance(
                model.explain(TEXTS[0], label).to_dict()["words"]
            )
            assert list(answer["heads"]["other"]["bias"]) == ["x", "y"]
        assert "no label 'z': choose from 'a'" in post(["x", "z"]).json()["detail"]
        assert [post(label).status_code for label in ("z", 3, [None])] == [422] * 3
        assert post("a", "/predict").status_code == 422


def test_a_model_whose_folder_is_gone_says_so(tmp_path, folder):
    model = branchfit.load(shutil.copytree(folder, tmp_path / "model"), precision="int8")
    shutil.rmtree(tmp_path / "model")
    with pytest.raises(branchfit.BranchFitError, match="removed or replaced"):
        model.explain("A film.")
