"""The compiled transformer against the library's, and when it is taken."""

import json
import logging
import os
import pickle
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from support.deployed import PATIENCE, TEXTS
from support.encoder_zoo import DEPTH, WINDOW, pretrained, saved
from support.runs import TEST, TRAIN, metrics, train

import branchfit
from branchfit.cache import usual_cache_folder
from branchfit.data.batches import padded
from branchfit.features import compute as choosing
from branchfit.features.compute import Compute
from branchfit.inference.model import Model
from branchfit.nn.adapter import Adapter, AdapterLayout
from branchfit.nn.encoders.base import LayerSelection
from branchfit.nn.encoders.compiled import CompiledEncoder, Reading
from branchfit.nn.kernels.session import Session, cores_lent_to_engine, engine_threads
from branchfit.serving.engine import batcher, readers
from branchfit.serving.engine.jobs import Job
from branchfit.store import compiled as store
from branchfit.store.encoder import SavedEncoder, save_encoder
from branchfit.store.tensors import with_format

pytestmark = pytest.mark.skipif(not Compute.choose("cpu").tries_int8, reason="it needs an x86 CPU with AVX2")

CPU, TOP = torch.device("cpu"), LayerSelection((DEPTH - 1,))
SMALL = ["data.sample=40", "data.test_sample=30", "baselines=[]"]


@pytest.fixture(scope="module", params=["masked", "headless"])
def encoder(request, tmp_path_factory):
    """RoBERTa and BERT. Fresh ones have biases of 0 and gains of 1, which would hide a mix-up among them."""
    found = saved(pretrained(tmp_path_factory, request.param))
    model, generator = found.load().requires_grad_(False), torch.Generator().manual_seed(0)
    for weight in model.parameters():
        weight += 0.2 * (weight.dim() == 1) * torch.randn(weight.shape, generator=generator)
    return save_encoder(tmp_path_factory.mktemp("compiled"), model, found.tokenizer, "random", None)


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    start = f"pretrained={pretrained(tmp_path_factory, 'headless')}"
    adapter = ["experiment=auto", "schedule=adapter", "trainer.precision=auto"]
    ways = {"int8": ["trainer.precision=auto"], "fp32": [], "adapter": adapter, "other": [*adapter, "seed=7"]}
    return {name: train(tmp_path_factory.mktemp(name), *own[:1], start, *SMALL, *own[1:]) for name, own in ways.items()}


@pytest.fixture
def threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


def compiled(encoder, int8, cache=None):
    return store.compiled(encoder, store.bert_config(encoder), int8, cache or usual_cache_folder()).encoder


def documents_of(encoder, lengths):
    spec, random = encoder.manifest.encoder, np.random.default_rng(0)
    return [np.array([*spec.opening, *random.integers(5, 300, length), *spec.closing]) for length in lengths]


def adapter_for(model, selection, rank):
    adapter = Adapter(AdapterLayout(rank=rank, targets=model.adapter_targets(selection)), rank).requires_grad_(False)
    for weight in adapter.up:
        weight.normal_(0, 0.3, generator=torch.Generator().manual_seed(rank))
    return adapter


@pytest.mark.parametrize("layers", [(DEPTH - 1,), (0,), (0, 2)])
@pytest.mark.parametrize("rank", [0, 3])
def test_fp32_gives_the_librarys_states_whole_and_in_parts(encoder, layers, rank):
    library, ours, selection = encoder.load().requires_grad_(False), compiled(encoder, False), LayerSelection(layers)
    assert list(ours.adapter_targets(selection).items()) == list(library.adapter_targets(selection).items())
    selection = selection._replace(adapter=adapter_for(library, selection, rank) if rank else None)
    ids, mask = padded(documents_of(encoder, [0, 7, 7, WINDOW - 2, WINDOW - 1, 2500]), CPU)
    expected, parts = library(ids, mask, selection), list(ours.parts(ids[-1], selection))
    torch.testing.assert_close(ours(ids, mask, selection), expected, atol=1e-4, rtol=0)
    whole = [torch.cat(layer, 1) for layer in zip(*parts, strict=True)]
    assert len(parts) > 1
    torch.testing.assert_close(whole, [layer[-1:] for layer in expected], atol=1e-4, rtol=0)


def test_int8_is_near_fp32(encoder):
    ids, mask = padded(documents_of(encoder, range(30)), CPU)
    selection = TOP._replace(adapter=adapter_for(encoder.load(), TOP, 2))
    rounded, exact = (compiled(encoder, int8)(ids, mask, selection)[0][mask] for int8 in (True, False))
    assert 1e-4 < (rounded - exact).norm() / (exact - exact.mean(0)).norm() < 0.06


def test_smoothing_halves_the_error_of_a_feature_that_is_far_larger_than_the_rest(encoder, tmp_path, monkeypatch):
    model = encoder.load().requires_grad_(False)
    # A feature that is large and the same for every token, which the layer's own weights and biases cancel.
    for block in model.model.encoder.layer:
        block.attention.output.LayerNorm.bias[0] += 60
        block.intermediate.dense.weight[:, 0] /= 60
        block.output.dense.bias[0] -= 60
    skewed = save_encoder(tmp_path / "encoder", model, encoder.tokenizer, "skewed", None)
    smoothed = store.compiled(skewed, store.bert_config(skewed), True, tmp_path / "with").error
    monkeypatch.setattr("branchfit.nn.kernels.bert.constants._smoothing_factors", lambda peaks, _: peaks**0)
    assert smoothed < store.compiled(skewed, store.bert_config(skewed), True, tmp_path / "without").error / 2


@pytest.mark.parametrize("count", [1, 3])
def test_in_int8_no_bit_of_a_text_depends_on_its_batch_its_neighbours_adapters_or_the_threads(encoder, threads, count):
    alone = compiled(encoder, True)
    adapters = [
        None,
        *(adapter_for(alone, TOP, rank) for rank in (1, 4, 20)),
        adapter_for(alone, LayerSelection((1,)), 4),
    ]
    lengths = np.random.default_rng(1).integers(0, 60, 90)
    readings = [Reading(ids, adapters[at % 5]) for at, ids in enumerate(documents_of(encoder, lengths))]
    expected = [own for reading in readings for _, own in alone.read([reading], TOP.layers)]
    threads(count)
    for some in (90, 7):
        # Copied at once, so that one that was given before its last window would differ.
        found = {at: own.clone() for at, own in compiled(encoder, True).read(readings[:some], TOP.layers)}
        torch.testing.assert_close(found, dict(enumerate(expected[:some])), atol=0, rtol=0)


def test_a_graph_is_compiled_once_and_again_if_it_is_damaged(encoder, tmp_path, monkeypatch):
    calls, compile_graph = [], store._compile
    monkeypatch.setattr(store, "_compile", lambda *arguments: calls.append(1) or compile_graph(*arguments))
    ids, mask = padded(documents_of(encoder, [9]), CPU)
    first, second = (compiled(encoder, True, tmp_path)(ids, mask, TOP) for _ in range(2))
    assert len(calls) == 1
    [file] = tmp_path.glob("graphs/*/model.onnx")
    file.write_bytes(file.read_bytes()[:-1] + b"\xff")
    third = compiled(encoder, True, tmp_path)(ids, mask, TOP)
    assert len(calls) == 2
    (blocked := tmp_path / "a file").touch()
    for found in (second, third, compiled(encoder, True, blocked)(ids, mask, TOP)):
        torch.testing.assert_close(found, first, atol=0, rtol=0)


def described_as(encoder, folder, **config):
    encoder.copy_to(folder)
    manifest = encoder.manifest.model_dump(mode="json")
    manifest["encoder"]["config"] |= config
    (folder / "encoder.json").write_text(json.dumps(with_format(manifest)))
    return SavedEncoder(folder)


@pytest.mark.parametrize("change", [{"hidden_act": "relu"}, {"is_decoder": True}])
def test_what_the_graph_lacks_is_left_to_the_library(encoder, tmp_path, change):
    opened, compute = Compute.choose("cpu").open_frozen(described_as(encoder, tmp_path, **change), tmp_path, True)
    assert not isinstance(opened, CompiledEncoder) and compute.precision != "int8"


@pytest.mark.parametrize("change", [{"num_hidden_layers": DEPTH + 1}, {"hidden_size": 8}])
def test_weights_that_do_not_fit_their_description_are_refused(encoder, tmp_path, change):
    with pytest.raises(branchfit.BranchFitError, match="does not fit its own description"):
        Compute.choose("cpu").open_frozen(described_as(encoder, tmp_path / "encoder", **change), tmp_path, True)


def test_if_the_engine_fails_the_library_takes_over(encoder, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(store, "onnx_model", lambda *_: b"no graph")
    opened, _ = Compute.choose("cpu").open_frozen(encoder, tmp_path, True)
    assert not isinstance(opened, CompiledEncoder) and "cannot be compiled" in caplog.text


def test_a_model_is_compiled_with_no_home_folder(runs, monkeypatch):
    def no_home(*_, **__):
        raise RuntimeError("could not determine the home directory")

    monkeypatch.delenv("BRANCHFIT_CACHE")
    monkeypatch.setattr("branchfit.cache.user_cache_path", no_home)
    assert Model(runs["int8"], Compute.choose("cpu")).compute.precision == "int8"


def test_many_texts_are_predicted_after_the_main_thread_has_ended(runs):
    script = (
        "import sys, threading, torch, branchfit\n"
        "torch.set_num_threads(2)\n"
        "model = branchfit.load(sys.argv[1], device='cpu')\n"
        "def work():\n"
        "    threading.main_thread().join()\n"
        "    print(len(model.predict(['A fine film.'] * 600)))\n"
        "threading.Thread(target=work).start()\n"
    )
    assert subprocess.check_output([sys.executable, "-c", script, runs["int8"]], text=True) == "600\n"


def test_an_encoder_that_int8_harms_gets_it_only_when_asked(encoder, monkeypatch):
    monkeypatch.setattr(choosing, "_MOST_INT8_ERROR", 1e-4)
    auto, asked = (
        Compute.choose("cpu", own).open_frozen(encoder, usual_cache_folder(), True) for own in ("auto", "int8")
    )
    assert auto[1].precision != "int8" and asked[1].precision == "int8"


def test_auto_takes_int8_only_if_every_head_learned_in_it(runs, tmp_path, caplog):
    assert Model(runs["fp32"], Compute.choose("cpu")).compute.precision != "int8"
    shutil.copytree(runs["int8"] / "model", tmp_path, dirs_exist_ok=True)
    model = Model(tmp_path, Compute.choose("cpu"))
    assert model.compute.precision == "int8"
    with caplog.at_level(logging.WARNING):
        model.load_heads()
        assert not caplog.messages
        shutil.copy(runs["fp32"] / "model/heads/label.safetensors", tmp_path / "heads/late.safetensors")
        model.load_heads(["late"])
    assert "late.safetensors did not learn in int8" in caplog.text
    assert Model(tmp_path, Compute.choose("cpu")).compute.precision != "int8"


def test_a_head_that_trains_on_live_states_is_scored_and_run_in_floats(tmp_path, tmp_path_factory):
    start = f"pretrained={pretrained(tmp_path_factory, 'headless')}"
    run = train(tmp_path, start, *SMALL, "trainer.precision=auto", "schedule.cache_states=false")
    assert Model(run, Compute.choose("cpu")).compute.precision != "int8"


@pytest.mark.parametrize("name", ["int8", "adapter"])
def test_a_run_in_int8_has_its_saved_models_scores_and_explanations_add_up(runs, tmp_path, branchfit_cli, name):
    run = train(
        tmp_path,
        *["experiment=auto", "schedule=adapter"] * (name == "adapter"),
        f"pretrained={runs[name]}",
        "data.sample=40",
        f"data.train={TRAIN}",
        f"data.test={TEST}",
        "trainer.precision=auto",
    )
    code, out, _ = branchfit_cli("evaluate", run, TEST, "--device", "cpu")
    scores = json.loads(out)
    assert code == 0 and scores == pytest.approx({key: metrics(run)[key] for key in scores}, abs=1e-4)
    model = Model(run, Compute.choose("cpu"))
    heads, documents = model.load_heads(), [(text,) for text in TEXTS]
    assert model.compute.precision == "int8"
    for explanation, logits in zip(
        model.explain(documents, heads)["label"], model.logits(documents, heads)["label"], strict=True
    ):
        total = np.sum([list(token.contributions.values()) for token in explanation.tokens], 0)
        np.testing.assert_allclose(total + list(explanation.bias.values()), logits - logits.mean(), atol=1e-4)


def test_requests_for_different_adapters_are_read_in_one_step(runs, tmp_path):
    shutil.copytree(runs["adapter"] / "model", tmp_path, dirs_exist_ok=True)
    for name in ("other", "int8"):
        shutil.copy(runs[name] / "model/heads/label.safetensors", tmp_path / f"heads/{name}.safetensors")
    model = Model(tmp_path, Compute.choose("cpu"))
    heads, documents = model.load_heads(), [("A fine film.",), ("Dull, and far too long.",)]
    asked = [*({name: head} for name, head in heads.items()), heads]
    queue = batcher.Batcher(readers.reader_for(model))
    for job in (jobs := [Job(own, documents, model.tokenizer.encode(documents)) for own in asked]):
        queue.submit(job)
    with queue.running():
        for job in jobs:
            for name, logits in model.logits(documents, job.heads).items():
                found = [list(row[name]["probabilities"].values()) for row in job.result.result(PATIENCE)]
                np.testing.assert_allclose(found, logits.softmax(1), atol=1e-5)
    assert queue.steps == 1


def test_fitting_a_head_imports_none_of_the_slow_libraries_that_it_does_not_use(runs, tmp_path):
    script = "import atexit, sys, runpy; atexit.register(lambda: print(*sys.modules)); runpy.run_module('branchfit')"
    command = [sys.executable, "-c", script, "fit", TRAIN, "--pretrained", runs["int8"], "--out", tmp_path / "run"]
    settings = ["schedule=head_only", "trainer.max_steps=3", "trainer.accelerator=cpu", "baselines=[mean_pool]"]
    modules = set(subprocess.check_output([*command, *settings, "save.report=true"], text=True).split())
    assert "onnxruntime" in modules and (tmp_path / "run/report.html").is_file()
    assert not modules & {"lightning_fabric", "datasets", "wandb"}


def test_predicting_imports_neither_transformers_nor_onnx_and_survives_a_pickle(runs):
    model = branchfit.load(runs["adapter"], device="cpu")
    np.testing.assert_array_equal(model.predict_proba(TEXTS), pickle.loads(pickle.dumps(model)).predict_proba(TEXTS))
    script = "import sys, branchfit; branchfit.load(sys.argv[1], device='cpu').predict(['a']); print(*sys.modules)"
    assert Path(os.environ["BRANCHFIT_CACHE"], "graphs").is_dir()
    modules = subprocess.check_output([sys.executable, "-c", script, runs["adapter"]], text=True).split()
    assert "onnxruntime" in modules and not {"transformers", "onnx", "pytorch_lightning", "sklearn"} & set(modules)


def test_lent_cores_come_back_even_after_an_error(threads):
    threads(3)
    with pytest.raises(KeyError), cores_lent_to_engine():
        assert (torch.get_num_threads(), engine_threads()) == (1, 3)
        raise KeyError
    assert (torch.get_num_threads(), engine_threads()) == (3, 3)


def test_a_thread_that_starts_while_cores_are_lent_gets_them_all(threads):
    def lend():
        with cores_lent_to_engine():
            lent = engine_threads()
        return lent, torch.get_num_threads()

    threads(3)
    with cores_lent_to_engine(), ThreadPoolExecutor(1) as pool:
        assert pool.submit(lend).result() == (3, 3)


def upper_adapter(encoder, seed):
    targets = {name: shape for name, shape in encoder.adapter_targets(TOP).items() if not name.startswith("0.")}
    adapter = Adapter(AdapterLayout(rank=3, targets=targets), seed).requires_grad_(False)
    for weight in adapter.up:
        weight.normal_(std=0.3, generator=torch.Generator().manual_seed(seed))
    return adapter


@pytest.mark.parametrize("precision", ["int8", "fp32"])
def test_the_lower_layers_run_once_for_all_adapters_and_change_no_bit(encoder, precision, monkeypatch):
    compiled, _ = Compute.choose("cpu", precision).open_frozen(encoder, None, True)
    tokens = encoder.tokenizer.encode([("A fine film.",), ("dull " * 3 * WINDOW,), ("",)])
    ids, mask = padded(tokens, CPU)
    selections = [TOP, *(TOP._replace(adapter=upper_adapter(compiled, seed)) for seed in (1, 2))]
    alone = [compiled(ids, mask, selection)[0] for selection in selections]
    assert not torch.equal(alone[1], alone[2])

    from_embeddings, run = [], Session.run
    monkeypatch.setattr(
        Session, "run", lambda self, names, feed: from_embeddings.append(not feed["first"]) or run(self, names, feed)
    )
    sharing = compiled.sharing_lower_layers(min(selection.shared_depth for selection in selections))
    for selection, wanted in zip(selections, alone, strict=True):
        from_embeddings.clear()
        assert torch.equal(sharing(ids, mask, selection)[0], wanted)
        assert any(from_embeddings) == (selection is TOP)


def test_the_upper_layers_alone_give_the_whole_encoders_states(encoder):
    model = encoder.load()
    ids, mask = padded(encoder.tokenizer.encode([("A fine film, all in all.",), ("Dull.",), ("",)]), CPU)
    selection = TOP._replace(adapter=upper_adapter(model, seed=1))
    [lower] = model(ids, mask, LayerSelection((0,)))
    [upper] = model.read_upper_layers(lower[mask], mask, selection)
    torch.testing.assert_close(upper[mask], model(ids, mask, selection)[0][mask], atol=1e-4, rtol=0)


def test_an_adapter_of_the_upper_layers_gives_the_librarys_states_beside_one_of_all_layers(encoder):
    library, ours = encoder.load().requires_grad_(False), compiled(encoder, False)
    upper = upper_adapter(ours, 1)
    adapters = [upper, adapter_for(ours, TOP, upper.layout.rank)]
    [ids] = documents_of(encoder, [7])
    expected = [library(*padded([ids], CPU), TOP._replace(adapter=adapter))[0] for adapter in adapters]
    for count in (1, 2):
        states = dict(ours.read([Reading(ids, adapter) for adapter in adapters[:count]], TOP.layers))
        torch.testing.assert_close([states[row] for row in range(count)], expected[:count], atol=1e-4, rtol=0)
