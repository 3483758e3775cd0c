"""A transformer's contributions, on tiny random models of each architecture."""

import json
import pickle
import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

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
from branchfit.nn.relevance import Faded
from branchfit.runtime.relevance import scaled_to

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
def test_words_add_up_to_what_the_text_changes_and_a_faded_word_is_seen_by_no_other(
    tmp_path, tmp_path_factory, architecture, head, layers
):
    random_transformer(tmp_path, tmp_path_factory, architecture)
    enrich(random_head(tmp_path, "head", LABELS[:3], head=head, layers=layers), ngrams=128, adapter=True)
    model = open_model(tmp_path)
    heads = model.load_heads()
    lengths = [len(ids) for ids in model.tokenizer.encode(DOCUMENTS)]
    assert min(lengths) < WINDOW < max(lengths) / 3
    logits = model.logits([("",), *DOCUMENTS], heads)["head"]
    empty, *logits = logits - logits.mean(1, keepdim=True)
    assert torch.stack(logits).std(0).min() > 0.02
    for explanation, text_logits in zip(model.explain(DOCUMENTS, heads)["head"], logits, strict=True):
        summed = [sum(contributions(explanation, label)) for label in LABELS[:3]]
        np.testing.assert_allclose(list(explanation.bias.values()), empty, rtol=0, atol=1e-4)
        np.testing.assert_allclose(summed, text_logits - empty, rtol=0, atol=1e-4)

    ids = torch.tensor([[7, 8, 9, 10, 11], [7, 8, 12, 10, 11]])
    differs = (ids[0] != ids[1]).expand(2, -1)

    def states(mode):
        with mode:
            return model.torch_encoder().read_windows(ids, ids > 0, heads["head"].readout.selection)[-1]

    plain = states(nullcontext())
    torch.testing.assert_close(states(Faded(differs * 0.0, ids == 11)), plain, rtol=0, atol=1e-4)
    faded = states(Faded(differs * -100.0, ids == 11))
    assert (plain[0] - plain[1])[3:].abs().max() > 1e-3
    torch.testing.assert_close(faded[0, 3:], faded[1, 3:], rtol=0, atol=1e-5)


def test_a_token_is_credited_with_how_far_it_draws_the_others_to_its_value():
    values = torch.tensor([2.0, -3.0, 5.0]).view(1, 1, 3, 1)
    change = torch.zeros(1, 3, requires_grad=True)
    with Faded(change, torch.tensor([[False, False, True]])):
        attended = torch.nn.functional.scaled_dot_product_attention(values / 10, values, values)
    [shares] = torch.autograd.grad(attended.sum(), change)[0]
    pulls = (values / 10 * values.mT).softmax(-1) * (values.mT - attended)
    # Only the last token's pull on itself counts.
    torch.testing.assert_close(shares, (pulls[0, 0] * (1 - torch.diag(torch.tensor([1, 1, 0])))).sum(0))


def test_a_state_is_credited_with_how_it_differs_from_the_mean_of_all_windows(monkeypatch, tmp_path, folder):
    shutil.copytree(folder / "encoder", tmp_path / "encoder")
    enrich(random_head(tmp_path, "head", LABELS, head=HYBRID | {"att": None}), ngrams=0)
    model = open_model(tmp_path)
    [head] = model.load_heads().values()
    states = model.states(model.tokenizer.encode(DOCUMENTS[-1:]), [head])
    [(_, totals)] = predict_with_totals(states, model.compute, head.readout)
    monkeypatch.setattr(relevance_module, "Faded", lambda *_: nullcontext())
    [shares] = relevance(model.torch_encoder(), head.readout, states.tokens, [totals], torch.eye(6)[None])
    [terms] = states([0]).attribute(head.readout, states([0]).pool(head.readout)).contributions
    assert len(terms) > 3 * WINDOW
    torch.testing.assert_close(shares, terms - terms.mean(0), rtol=0, atol=1e-5)


@pytest.mark.parametrize("total", [-40, -1, 0, 1, 40])
def test_scaling_keeps_the_order_and_needs_no_word_on_the_right_side(total):
    unscaled = np.array([[3, 3, 0], [1, 2, 0], [0, 1, 0], [-2, 0, 0]], float)
    scaled = scaled_to(np.full(3, total), unscaled)
    np.testing.assert_allclose(scaled.sum(0), total, atol=1e-9)
    assert (np.diff(scaled[:, :2], axis=0) < 0).all()
    np.testing.assert_allclose(scaled[:, 2], total / 4, atol=1e-9)
    np.testing.assert_allclose(scaled_to(np.full(3, -total), -unscaled), -scaled)
    np.testing.assert_allclose(scaled_to(unscaled.sum(0), unscaled), unscaled, atol=1e-9)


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
