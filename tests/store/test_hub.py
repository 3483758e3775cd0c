import hashlib
import json
import os
import shutil
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from http.server import BaseHTTPRequestHandler, HTTPServer

import huggingface_hub
import numpy as np
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from support.encoder_zoo import DEPTH, WINDOW, byte_tokenizer, hub_folder, pretrained, saved
from support.hub_stand_in import point_client_at
from support.runs import SHORT_LM, TRAIN, assert_equal_weights, final_weights, metrics, train

import branchfit
from branchfit.errors import BranchFitError
from branchfit.nn.encoders.base import LayerSelection
from branchfit.nn.encoders.windows import TensorWindowing
from branchfit.nn.losses.decoder import IGNORED
from branchfit.settings.compose import compose_settings
from branchfit.store.encoder import find_encoder
from branchfit.store.hub import download as hub_download
from branchfit.store.hub.checkpoint import POOLING_FILE
from branchfit.training.language.hub_objectives import Causal, Masked
from branchfit.training.language.steps import LanguageSteps

TEXT = "Żółw 亀 found the film dull.\nI didn't."
BOTH = ["masked", "causal"]
FEW_ROWS = ["data.folds=null", "data.sample=20", "data.test_sample=4"]


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return {name: saved(pretrained(tmp_path_factory, name)) for name in (*BOTH, "headless")}


@pytest.fixture
def edited(tmp_path, tmp_path_factory):
    """A copy of a tiny model, with keys set in one of its JSON files."""

    def edit(name, file="config.json", folder="model", **keys):
        path = shutil.copytree(hub_folder(tmp_path_factory, name), tmp_path / folder) / file
        path.parent.mkdir(exist_ok=True)
        path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | keys))
        return tmp_path / folder

    return edit


def encoded(stored, *fields):
    return torch.from_numpy(stored.tokenizer.encode([fields])[0]).long()[None]


def states(encoder, ids, *layers):
    with torch.no_grad():
        return encoder(ids, torch.ones_like(ids, dtype=torch.bool), LayerSelection(layers))


@pytest.mark.parametrize("name", [*BOTH, "headless"])
def test_ids_and_states_are_the_librarys(models, tmp_path_factory, name):
    folder, ids = hub_folder(tmp_path_factory, name), encoded(models[name], TEXT[:27])
    theirs = transformers.AutoTokenizer.from_pretrained(folder)(TEXT[:27]).input_ids
    assert ids[0].tolist() == [0] * (name == "causal") + theirs
    _, *expected = transformers.AutoModel.from_pretrained(folder)(ids, output_hidden_states=True).hidden_states
    if name == "causal":
        expected[:-1] = [layer / layer.square().mean(-1, keepdim=True).sqrt() for layer in expected[:-1]]
    torch.testing.assert_close(states(models[name].load(), ids, *range(DEPTH)), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", BOTH)
def test_layers_above_the_one_read_are_not_run(models, name):
    encoder, calls = models[name].load(), []
    for layer, block in enumerate(encoder._blocks):
        block.register_forward_pre_hook(lambda *_, layer=layer: calls.append(layer))
    states(encoder, encoded(models[name], "A film"), 1)
    assert calls == [0, 1]


def test_threads_that_read_different_layers_do_not_meet(models):
    encoder, ids = models["masked"].load(), encoded(models["masked"], "A film")
    expected, together = states(encoder, ids, 1, 2), threading.Barrier(2)

    def wait(*_):
        together.wait(60)

    encoder._blocks[0].register_forward_pre_hook(wait)
    with ThreadPoolExecutor(2) as pool:
        torch.testing.assert_close(list(pool.map(lambda layer: states(encoder, ids, layer)[0], (1, 2))), expected)


@given(
    st.integers(16, 80),
    st.integers(1, 4),
    st.integers(0, 2),
    st.booleans(),
    st.lists(st.integers(0, 400), min_size=1, max_size=4),
)
def test_windows_fit_and_give_each_token_once(length, opening, closing, causal, texts):
    windowing = TensorWindowing(length, opening, closing, causal)
    lengths = [opening + text + closing for text in texts]
    windows = [window for row, size in enumerate(lengths) for window in windowing.cut(row, size)]
    given_once, overlap = [], windowing.room // 8
    for layout in windowing.batches(windows, 200, torch.device("cpu")):
        assert layout.real.shape[1] <= length
        for rows, positions, real, kept in zip(*layout, strict=True):
            row, seen, own = int(rows[0]), positions[real].tolist(), positions[kept].tolist()
            end, text = lengths[row] - closing, seen[opening : len(seen) - closing]
            assert seen == [
                *range(opening),
                *range(min(text, default=0), max(text, default=-1) + 1),
                *range(end, lengths[row]),
            ]
            given_once += [(row, position) for position in own]
            [window] = [one for one in windows if one.row == row and one.keep_from == own[0]]
            tokens = windowing.tokens(window, np.arange(lengths[row]))
            assert (tokens.tolist(), tokens[windowing.kept(window)].tolist()) == (seen, own)
            if text:
                before, after = (overlap, 0) if causal else (overlap // 2, overlap // 2)
                assert text[0] <= max(opening, own[0] - before) and text[-1] >= min(end - 1, own[-1] + after)
    assert sorted(given_once) == [(row, position) for row, size in enumerate(lengths) for position in range(size)]
    assert sum(window.size for window in windows) == sum(texts) + overlap * (len(windows) - len(texts))


def test_a_long_text_is_read_in_windows_between_the_markers(models):
    encoder = models["masked"].load()
    assert encoder.spec.window == WINDOW
    text = torch.arange(100, 160)[None]

    def framed(part):
        return states(encoder, torch.cat([torch.tensor([[0]]), part, torch.tensor([[2]])], 1), DEPTH - 1)[0]

    # 60 tokens, room for 38 and an overlap of 4: two windows of 32, which part in the overlap's middle.
    expected = torch.cat([framed(text[:, :32])[:, :31], framed(text[:, 28:])[:, 3:]], 1)
    torch.testing.assert_close(framed(text), expected, atol=1e-5, rtol=0)


def assert_spans_tile(tokenizer, document):
    spans = tokenizer.spans(document)
    assert len(spans) == len(tokenizer.encode([document])[0])
    assert spans[0] == (0, None, None)
    for index, field in enumerate(document):
        bounds = [bound for span in spans if span.field == index and span.start is not None for bound in span[1:]]
        assert bounds == sorted(bounds) and max(bounds, default=0) <= len(field)
    return [
        "".join(document[i][start:end] for field, start, end in spans if field == i and start is not None)
        for i in range(len(document))
    ]


@pytest.fixture(scope="module")
def prefixed(tmp_path_factory):
    return {name: saved(pretrained(tmp_path_factory, name), "tokenizer.prefix=the film: ") for name in BOTH}


@given(st.lists(st.text("aZ \n\t\x00.İß中🐢\u0301\u200d<|>", max_size=30), min_size=1, max_size=3).map(tuple))
def test_offsets_point_into_the_users_text(prefixed, document):
    assert_spans_tile(prefixed["masked"].tokenizer, document)
    assert assert_spans_tile(prefixed["causal"].tokenizer, document) == list(document)


def test_a_word_is_found_at_its_offsets(prefixed):
    spans = prefixed["masked"].tokenizer.spans(("İ", "🐢  The FILM"))
    assert spans[-3:] == [(1, 3, 6), (1, 7, 11), (1, None, None)]


@pytest.mark.parametrize("name", BOTH)
def test_a_prefix_is_tokenised_as_if_typed_and_opens_every_window(models, prefixed, name):
    assert torch.equal(encoded(prefixed[name], "the end"), encoded(models[name], "the film: the end"))
    encoder, seen = prefixed[name].load(), []
    encoder.model.get_input_embeddings().register_forward_pre_hook(lambda _, inputs: seen.extend(inputs[0].tolist()))
    states(encoder, encoded(prefixed[name], "the end " * 50), 0)
    opening = encoded(prefixed[name], "")[0, :4].tolist()
    assert len(seen) > 2 and all(window[:4] == opening for window in seen)


def test_a_model_gets_the_prefix_that_it_asks_for(models, edited):
    stated = edited("headless", "config_sentence_transformers.json", prompts={"query": "a: ", "classification": "b: "})
    e5 = edited("headless", folder="e5-small-v2")
    for stored, typed in [
        (saved(f"hf:{stated}"), "b: film"),
        (saved(f"hf:{e5}"), "query: film"),
        (
            saved(f"hf:{edited('headless', folder='nomic-embed-text-v1.5', name_or_path='nomic')}"),
            "classification: film",
        ),
        (saved(f"hf:{e5}", "tokenizer.prefix=''"), "film"),
    ]:
        assert torch.equal(encoded(stored, "film"), encoded(models["headless"], typed))


@pytest.mark.parametrize("both_ways", [False, True])
def test_a_decoder_that_reads_both_ways_is_not_taken_for_causal(tmp_path, both_ways):
    tokenizer, sizes = byte_tokenizer(), {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 8, "max_position_embeddings": WINDOW}
    config = transformers.Gemma3TextConfig(vocab_size=len(tokenizer), use_bidirectional_attention=both_ways, **sizes)
    # As EmbeddingGemma is saved. Its LM head is its embedding, so none seems to be missing.
    transformers.Gemma3TextModel(config).save_pretrained(folder := tmp_path / "gemma")
    tokenizer.save_pretrained(folder)
    assert saved(f"hf:{folder}").load().windowing.causal is not both_ways
    with pytest.raises(BranchFitError, match="no LM head") if both_ways else nullcontext():
        saved(f"hf:{folder}", "stage=finetune", *SHORT_LM)


def test_markers_in_a_text_stay_text(models):
    assert encoded(models["masked"], "[SEP] [MASK] [CLS]")[0, 1:-1].min() > 2
    assert encoded(models["causal"], "<|end|>")[0, 1:].min() > 0


def test_the_causal_loss_is_the_librarys(models, tmp_path_factory):
    objective = Causal(models["causal"].load(), models["causal"].load_decoder())
    ids = encoded(models["causal"], "the film was long")
    result = objective(ids[None, :, 1:-1], ids[None, :, 2:], [])
    library = transformers.AutoModelForCausalLM.from_pretrained(hub_folder(tmp_path_factory, "causal"))
    labels = ids.masked_fill(torch.arange(ids.shape[1]) < 2, IGNORED)
    torch.testing.assert_close(result.summed / result.targets, library(ids, labels=labels).loss)


def test_the_masked_loss_is_the_librarys_on_hidden_tokens(models, tmp_path_factory):
    objective, seen = Masked(models["masked"].load(), models["masked"].load_decoder()).eval(), []
    objective.encoder.model.get_input_embeddings().register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    tokens = torch.randint(5, 400, (1, 100, 20), generator=torch.Generator().manual_seed(0))
    tokens[..., 7] = 2
    result = objective(tokens, tokens, [])
    shown = seen[0][:, 1:-1]
    assert result.targets == 300 and (shown[:, 7] == 2).all()
    assert 215 < (shown == 4).sum() < 265 and 15 < ((shown != tokens[0]) & (shown != 4)).sum() < 45
    changed = shown != tokens[0]
    hidden_only = objective(tokens, tokens.masked_fill(~changed, IGNORED), [])
    library = transformers.AutoModelForMaskedLM.from_pretrained(hub_folder(tmp_path_factory, "masked"))
    labels = torch.nn.functional.pad(tokens[0].masked_fill(~changed, IGNORED), (1, 1), value=IGNORED)
    torch.testing.assert_close(hidden_only.summed / hidden_only.targets, library(seen[0], labels=labels).loss)


@pytest.mark.parametrize("name", BOTH)
def test_fine_tuning_lowers_perplexity_and_can_go_on_from_its_result(tmp_path, tmp_path_factory, name):
    finetune = ["stage=finetune", f"data.train={TRAIN}", "schedule.lr=0.3"]
    first = train(
        tmp_path / "first", *finetune, f"pretrained={pretrained(tmp_path_factory, name)}", "trainer.max_steps=15"
    )
    second = train(
        tmp_path / "second", *finetune, f"pretrained={first}", "trainer.max_steps=1", "schedule.batch_size=4"
    )
    assert metrics(first)["validation/perplexity"] < 0.8 * metrics(first)["validation/perplexity_before"]
    assert metrics(second)["validation/perplexity_before"] == pytest.approx(metrics(first)["validation/perplexity"])


def test_a_resumed_fine_tuning_equals_an_unbroken_one(tmp_path, tmp_path_factory, monkeypatch):
    arguments = ["stage=finetune", *SHORT_LM, f"pretrained={pretrained(tmp_path_factory, 'masked')}"]
    arguments += ["trainer.max_steps=4", "trainer.checkpoint_seconds=1e-9"]
    unbroken, loss = train(tmp_path / "unbroken", *arguments), LanguageSteps.loss
    monkeypatch.setattr(LanguageSteps, "loss", lambda self, batch: loss(self, batch) if batch.step < 2 else 1 / 0)
    with pytest.raises(ZeroDivisionError):
        train(tmp_path / "broken", *arguments)
    monkeypatch.setattr(LanguageSteps, "loss", lambda self, batch: loss(self, batch) if batch.step >= 2 else 1 / 0)
    assert_equal_weights(final_weights(train(tmp_path / "broken", *arguments)), final_weights(unbroken))


def test_a_transformer_trains_at_its_own_rates(tmp_path, models):
    finetune = ["stage=finetune", "data.train=x", "pretrained=hf:a/b"]
    assert compose_settings(finetune).schedule.name == "finetune_hub"
    assert compose_settings([*finetune, "schedule=finetune"]).schedule.name == "finetune"
    start = models["masked"]
    run = train(tmp_path, f"pretrained={start.folder}", "schedule=full", *FEW_ROWS, "trainer.max_steps=1")
    pairs = zip(start.load().parameters(), find_encoder(run).load().parameters(), strict=True)
    # Adam's first step moves a weight by the rate.
    assert 5e-5 < max((old - new).abs().max() for old, new in pairs) < 1e-4


def test_the_saved_model_loads_offline_and_runs_no_code(tmp_path, edited):
    wanted = dict.fromkeys(("AutoConfig", "AutoModel", "AutoModelForMaskedLM"), "own.Model")
    source = edited("masked", auto_map=wanted, attn_implementation="someone/kernel", _name_or_path="/home/me")
    (source / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    run = train(tmp_path / "run", f"pretrained=hf:{source}", f"cache={tmp_path / 'cache'}", *FEW_ROWS, "layers.index=2")
    expected = branchfit.load(run, precision="fp32").predict_proba([TEXT])[0, 0]
    assert not (tmp_path / "ran").exists()
    model = shutil.move(run / "model", tmp_path / "moved")
    for gone in (source, tmp_path / "cache"):
        shutil.rmtree(gone)
    assert {path.suffix for path in model.rglob("*.*")} == {".json", ".safetensors"}
    manifest = (model / "encoder/encoder.json").read_text()
    assert not any(word in manifest for word in ("own.Model", "someone/kernel", "/home/me"))
    script = f"""
import sys
def refuse(event, _):
    assert event not in ("socket.connect", "socket.getaddrinfo"), event
sys.addaudithook(refuse)
import branchfit
print(branchfit.load({str(model)!r}, precision="fp32").predict_proba([{TEXT!a}])[0, 0])
assert not {{"pytorch_lightning", "hydra", "datasets", "wandb"}} & sys.modules.keys()
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=600)
    assert (done.returncode, done.stderr) == (0, "")
    assert float(done.stdout) == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize(
    ("keys", "reason"),
    [
        ({"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}, "no architecture 'own'.*runs no code"),
        ({"is_encoder_decoder": True}, "neither a masked nor a causal"),
        ({"num_hidden_layers": DEPTH + 1}, "weights do not fit"),
    ],
)
def test_an_unfit_model_is_refused(edited, keys, reason):
    with pytest.raises(BranchFitError, match=reason):
        saved(f"hf:{edited('masked', **keys)}")


@pytest.mark.parametrize(
    ("file", "content"),
    [("model.safetensors", None), ("model.safetensors", b"cut"), ("tokenizer.json", None), ("config.json", b"[")],
)
def test_a_damaged_checkpoint_gets_one_line(edited, file, content):
    folder = edited("masked")
    (folder / file).write_bytes(content) if content else (folder / file).unlink()
    with pytest.raises(BranchFitError, match=r"^hf:model [^\n]+$"):
        saved(f"hf:{folder}")


def test_a_prefix_that_leaves_no_room_is_refused(tmp_path_factory):
    with pytest.raises(BranchFitError, match=r"shorten tokenizer\.prefix"):
        saved(pretrained(tmp_path_factory, "masked"), f"tokenizer.prefix={'film ' * WINDOW}")


@pytest.fixture
def hub_at(monkeypatch, tmp_path):
    yield lambda port: point_client_at(port, monkeypatch, tmp_path / "hub")
    huggingface_hub.close_session()


@pytest.mark.parametrize(
    ("status", "reason", "tries"), [(404, "does not serve hf:owner/name@v2", 1), (503, "HTTP 503", 4)]
)
def test_a_refusing_hub_is_asked_once_and_a_busy_one_again(hub_at, monkeypatch, status, reason, tries):
    monkeypatch.setattr(hub_download, "_LONGEST_WAIT_SECONDS", 0)
    asked = []

    class Refusing(BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            self.send_error(status)

    with HTTPServer(("127.0.0.1", 0), Refusing) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        hub_at(server.server_port)
        with pytest.raises(BranchFitError, match=reason):
            saved("hf:owner/name@v2")
        server.shutdown()
    assert [path.partition("?")[0] for path in asked if "owner" in path] == [
        "/api/models/owner/name/revision/v2"
    ] * tries


def test_a_mirror_that_serves_only_single_files_is_enough(hub_at, tmp_path_factory, caplog):
    folder, commit = hub_folder(tmp_path_factory, "masked"), "12345678" * 5
    files = {path.name: path.read_bytes() for path in folder.iterdir()}
    files[POOLING_FILE] = b'{"pooling_mode_lasttoken": true}'
    names = [*files, "pytorch_model.bin", "onnx/config.json"]
    info = {"id": "owner/mirrored", "sha": commit, "siblings": [{"rfilename": name} for name in names]}
    served = {f"/owner/mirrored/resolve/main/{name}": content for name, content in files.items()}
    served["/api/models/owner/mirrored"] = json.dumps(info).encode()

    class Mirror(BaseHTTPRequestHandler):
        def do_HEAD(self):
            content = served.get(self.path.partition("?")[0], b"")
            self.send_response(200 if content else 404)
            headers = {
                "Content-Length": len(content),
                "X-Repo-Commit": commit,
                "ETag": hashlib.sha1(content).hexdigest(),
            }
            for name, value in headers.items():
                self.send_header(name, str(value))
            self.end_headers()
            return content

        def do_GET(self):
            self.wfile.write(self.do_HEAD())

    with HTTPServer(("127.0.0.1", 0), Mirror) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        hub_at(server.server_port)
        found = saved("hf:owner/mirrored")
        server.shutdown()
    assert (found.manifest.name, found.manifest.encoder.pooling.modes) == ("owner/mirrored@1234567", ("lasttoken",))
    assert found.manifest.files == saved(f"hf:{folder}").manifest.files
    assert f"once: {len(files['model.safetensors']) / 1000:.1f} kB" in caplog.text


def test_a_silent_hub_is_given_up_on_unless_the_model_is_already_here(hub_at, monkeypatch, tmp_path, tmp_path_factory):
    monkeypatch.setattr(hub_download, "_PATIENCE_SECONDS", 0.1)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        hub_at(silent.getsockname()[1])
        with pytest.raises(BranchFitError, match=r"cannot download hf:owner/tiny \(.*Timeout.*\).*branchfit prepare"):
            saved("hf:owner/tiny")
        downloaded, commit = tmp_path / "hub/models--owner--tiny", "abcdef01" * 5
        shutil.copytree(hub_folder(tmp_path_factory, "masked"), downloaded / "snapshots" / commit)
        (downloaded / "snapshots" / commit / ".gitattributes").touch()
        (downloaded / "refs").mkdir()
        (downloaded / "refs/main").write_text(commit)
        first = saved("hf:owner/tiny")
        assert first.manifest.name == "owner/tiny@abcdef0"
        shutil.rmtree(downloaded)
        assert saved("hf:owner/tiny").fingerprint == first.fingerprint


def test_a_malformed_name_is_refused():
    with pytest.raises(BranchFitError, match=r"write hf:owner/name\[@revision\]"):
        saved("hf:./no/such/folder")


@pytest.mark.hub
@pytest.mark.skipif(os.environ.get("BRANCHFIT_TEST_HUB") != "1", reason="set BRANCHFIT_TEST_HUB=1 to download models")
@pytest.mark.parametrize(
    ("name", "typed", "window", "has_head"),
    [
        ("intfloat/e5-small-v2", "query: ", 512, False),
        ("sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2", "", 128, False),
        ("HuggingFaceTB/SmolLM2-135M", "<|endoftext|>", 1024, True),
    ],
    ids=["e5", "multilingual", "smollm"],
)
def test_a_real_model_gives_the_librarys_states(name, typed, window, has_head):
    stored = saved(f"hf:{name}")
    assert (stored.manifest.encoder.window, stored.has_decoder) == (window, has_head)
    ids, encoder = encoded(stored, TEXT), stored.load()
    assert ids[0].tolist() == transformers.AutoTokenizer.from_pretrained(name)(typed + TEXT).input_ids
    assert assert_spans_tile(stored.tokenizer, (TEXT,))[0].replace(" ", "").replace("\n", "") == "".join(TEXT.split())
    assert not set(stored.tokenizer.frame.closing) & set(encoded(stored, "a </s> [SEP] b")[0, :-1].tolist())
    expected = transformers.AutoModel.from_pretrained(name, dtype=torch.float32)(ids).last_hidden_state
    torch.testing.assert_close(states(encoder, ids, len(encoder.widths) - 1)[0], expected, atol=1e-4, rtol=0)


@pytest.mark.hub
@pytest.mark.skipif(os.environ.get("BRANCHFIT_TEST_HUB") != "1", reason="set BRANCHFIT_TEST_HUB=1 to download models")
def test_a_head_on_a_real_model_learns_the_sample(tmp_path):
    run = train(tmp_path, "pretrained=hf:intfloat/e5-small-v2", "data.sample=100", "trainer.max_steps=80")
    assert metrics(run)["test/accuracy"] > 0.75
