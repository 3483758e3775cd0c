"""An embedding model's own pooling, against sentence-transformers, on tiny random models."""

import json
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from support.deployed import TEXTS, open_model, random_head
from support.encoder_zoo import WIDTH, hub_folder, saved
from support.enriched import enrich
from support.exported import assert_answers_alike
from support.runs import ROOT, train

import branchfit
import branchfit_runtime
from branchfit.core.planning.suitability import unsuited
from branchfit.errors import BranchFitError
from branchfit.features import compute
from branchfit.labelling.embedding import Embedder
from branchfit.store.encoder import find_encoder

SHORT = ["A Dull FILM.", "Good", "The actors were not at all bad."]
HYBRID = {"kind": "hybrid", "att": [4], "agg": [6, 5]}
NORMALIZE = None
"""Among the steps, each of which is otherwise the settings of a `Dense`."""


@pytest.fixture
def embedding_model(tmp_path, tmp_path_factory):
    """A folder that sentence-transformers wrote."""

    def make(architecture, mode, steps=(), prompt=None, include_prompt=True):
        from sentence_transformers import SentenceTransformer
        from sentence_transformers.sentence_transformer import modules

        torch.manual_seed(0)
        transformer = modules.Transformer(str(hub_folder(tmp_path_factory, architecture)))
        transformer.tokenizer.pad_token = transformer.tokenizer.pad_token or transformer.tokenizer.eos_token
        parts = [transformer, modules.Pooling(WIDTH, mode, include_prompt)]
        parts += [modules.Dense(**step) if step else modules.Normalize() for step in steps]
        prompts = {"prompts": {"classification": prompt}, "default_prompt_name": "classification"} if prompt else {}
        SentenceTransformer(modules=parts, device="cpu", **prompts).save(
            str(tmp_path / "source"), create_model_card=False
        )
        return tmp_path / "source"

    return make


def dense(inputs=WIDTH, outputs=WIDTH, **settings):
    return {"in_features": inputs, "out_features": outputs, **settings}


def their_vectors(source):
    from sentence_transformers import SentenceTransformer

    return SentenceTransformer(str(source), device="cpu", local_files_only=True).encode(SHORT, batch_size=1)


def with_random_head(source, **described):
    folder = source.with_name("model")
    saved(f"hf:{source}").copy_to(folder / "encoder")
    return folder, random_head(folder, "head", ("a", "b", "c"), head=HYBRID, **described)


def assert_embeds_alike(source):
    folder, _ = with_random_head(source)
    expected = their_vectors(source)
    assert np.ptp(expected, axis=0).max() > 0.01
    np.testing.assert_allclose(branchfit.load(folder, precision="fp32").embed(SHORT), expected, rtol=0, atol=1e-4)
    return folder


def edit(path, **keys):
    path.write_text(json.dumps(json.loads(path.read_text()) | keys))


@pytest.mark.parametrize(
    ("architecture", "mode", "settings"),
    [
        ("headless", "cls", {}),
        ("headless", "mean", {"steps": [NORMALIZE]}),
        ("headless", "mean", {"prompt": "the film: ", "include_prompt": False}),
        ("headless", "cls", {"steps": [dense(), NORMALIZE], "prompt": "the film: "}),
        ("masked", "max", {"steps": [dense(outputs=6, use_residual=True, activation_function=torch.nn.GELU())]}),
        ("mpnet", ["mean_sqrt_len_tokens", "cls"], {}),
        ("modernbert", "cls", {"steps": [dense(outputs=24), NORMALIZE, dense(24, 8, activation_function=None)]}),
        ("causal", "lasttoken", {"steps": [NORMALIZE]}),
        ("causal", "weightedmean", {"prompt": "the film: ", "include_prompt": False}),
    ],
)
def test_embed_gives_the_librarys_vectors(embedding_model, architecture, mode, settings):
    folder = assert_embeds_alike(embedding_model(architecture, mode, **settings))
    assert np.isfinite(branchfit.load(folder).predict_proba(TEXTS)).all()


def test_an_old_folder_with_flags_a_pickle_and_lower_case(embedding_model):
    source = embedding_model("causal", "mean", [dense()])
    flags = {"word_embedding_dimension": WIDTH, "pooling_mode_lasttoken": True, "pooling_mode_mean_tokens": True}
    (source / "1_Pooling/config.json").write_text(json.dumps(flags))
    edit(source / "2_Dense/config.json", in_features=2 * WIDTH)
    weights = load_file(source / "2_Dense/model.safetensors") | {"linear.weight": torch.randn(WIDTH, 2 * WIDTH) / 5}
    (source / "2_Dense/model.safetensors").unlink()
    torch.save(weights, source / "2_Dense/pytorch_model.bin")
    edit(source / "sentence_bert_config.json", do_lower_case=True)
    model = branchfit.load(assert_embeds_alike(source), precision="fp32")
    np.testing.assert_array_equal(model.embed([SHORT[0]]), model.embed([SHORT[0].lower()]))
    assert [word.text for word in model.explain(SHORT[0]).words] == ["A", "Dull", "FILM", "."]


def test_a_model_that_takes_the_mean_still_fits_its_old_heads(embedding_model):
    source = embedding_model("headless", "mean", [NORMALIZE])
    with_modules = saved(f"hf:{source}")
    (source / "modules.json").unlink()
    shutil.rmtree(source / "1_Pooling")
    assert saved(f"hf:{source}").fingerprint == with_modules.fingerprint


def test_an_encoder_that_was_stored_without_its_pooling_says_so():
    stored = find_encoder(ROOT / "tests/released/release-0.2/first-token")
    assert "an earlier release stored it to take the mean" in unsuited(stored, [("A film.",)])


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"type": "their_code.Dense"}, "module their_code.Dense is no Dense or Normalize"),
        ({"type": "sentence_transformers.models.LSTM"}, "module LSTM is no Dense or Normalize"),
        ({"path": "../2_Dense"}, "names the folder '../2_Dense'"),
        ({"activation_function": "their_code.Tanh"}, "activation: input should be"),
    ],
)
def test_what_is_not_known_is_refused_by_name(embedding_model, change, cause):
    source = embedding_model("headless", "cls", [dense()])
    if "activation_function" in change:
        edit(source / "2_Dense/config.json", **change)
    else:
        *others, last = json.loads((source / "modules.json").read_text())
        (source / "modules.json").write_text(json.dumps([*others, last | change]))
    with pytest.raises(BranchFitError, match=cause):
        saved(f"hf:{source}")


@pytest.mark.parametrize(
    ("architecture", "mode", "steps"),
    [("headless", "cls", [dense(bias=False), NORMALIZE]), ("causal", "lasttoken", []), ("mpnet", "max", [])],
)
def test_relevance_reaches_the_words_and_adds_up(embedding_model, architecture, mode, steps):
    folder, path = with_random_head(embedding_model(architecture, mode, steps))
    enrich(path, ngrams=0, adapter=True)
    model = open_model(folder)
    heads = model.load_heads()
    empty, *explanations = model.explain([("",), (SHORT[2],), (TEXTS[-1],)], heads)["head"]
    for explanation in explanations:
        assert explanation.starting_point == pytest.approx(empty.logits, abs=1e-4)
        assert np.std([list(word.contributions.values()) for word in explanation.words], axis=0).min() > 1e-4


def test_training_and_labelling_take_the_models_own_vector(embedding_model, tmp_path):
    source = embedding_model("headless", "cls", [dense(outputs=10), NORMALIZE])
    expected = their_vectors(source)
    np.testing.assert_allclose(
        Embedder(f"hf:{source}", []).embed([(text,) for text in SHORT]).means, expected, atol=0.02
    )
    small = ["data.sample=40", "data.test_sample=10", "data.folds=2", "trainer.max_steps=20"]
    run = train(tmp_path / "run", "experiment=auto", f"pretrained=hf:{source}", "schedule=adapter", *small)
    model = branchfit.load(run, precision="fp32")
    adapted = model.embed(SHORT)
    # The adapter learned through the pooling.
    assert 1e-5 < np.abs(adapted - expected).max() < 0.5
    np.testing.assert_allclose(np.linalg.norm(adapted, axis=1), 1, atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("architecture", "mode", "steps", "int8"),
    [("headless", "cls", [dense(), NORMALIZE], True), ("causal", ["lasttoken", "max"], [dense(2 * WIDTH, 10)], False)],
)
def test_an_exported_file_pools_alike(embedding_model, monkeypatch, branchfit_cli, architecture, mode, steps, int8):
    # Random weights suit int8 less than trained ones do.
    monkeypatch.setattr(compute, "_MOST_INT8_ERROR", 1)
    folder, path = with_random_head(embedding_model(architecture, mode, steps))
    enrich(path, ngrams=0, adapter=True, int8=int8)
    code, _, messages = branchfit_cli("export", folder, folder / "model.onnx")
    assert code == 0, messages
    exported = branchfit_runtime.load(folder / "model.onnx")
    precision = "int8" if "in int8" in messages else "fp32"
    assert_answers_alike(exported, branchfit.load(folder, device="cpu", precision=precision), TEXTS)
