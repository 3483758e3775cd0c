"""An encoder from the hub is the whole model, whatever the hub or an earlier download did."""

import json
import os
import shutil

import huggingface_hub
import pytest
import torch
import transformers
from support import hub_stand_in
from support.encoder_zoo import WINDOW, hub_folder
from support.hub_stand_in import Repository, stand_in_hub

from branchfit.cache import cached_entry
from branchfit.errors import BranchFitError
from branchfit.files import digest
from branchfit.store.hub import download, prefixes
from branchfit.store.hub.checkpoint import Checkpoint
from branchfit.store.hub.convert import _convert, hub_encoder

NAME = "owner/embedder"
COMMIT = "1" * 40
TRAINED_WINDOW = 24
MODULES = [
    {"idx": 0, "path": "", "type": "sentence_transformers.models.Transformer"},
    {"idx": 1, "path": "1_Pooling", "type": "sentence_transformers.models.Pooling"},
]
DESCRIPTIONS = {
    "modules.json": MODULES,
    "1_Pooling/config.json": {"pooling_mode_mean_tokens": True},
    "sentence_bert_config.json": {"max_seq_length": TRAINED_WINDOW},
    "config_sentence_transformers.json": {"prompts": {"classification": "film: "}},
}


@pytest.fixture
def plain(tmp_path_factory):
    return hub_folder(tmp_path_factory, "headless")


@pytest.fixture
def hub(monkeypatch, tmp_path, plain):
    """It answers its next `busy` requests for a list of files with 429, and notes the `waits` between them."""
    files = {path.name: path.read_bytes() for path in plain.iterdir()}
    described = {name: json.dumps(content).encode() for name, content in DESCRIPTIONS.items()}

    def info(handler, *arguments):
        if not server.busy:
            return hub_stand_in.Handler.info(handler, *arguments)
        server.busy -= 1
        return handler.send(429, Retry_After=3)

    def resolve(handler, name, revision, path):
        commit = server.repositories[name].commit(revision)
        if path not in server.repositories[name].commits[commit]:
            return handler.send(404, X_Error_Code="EntryNotFound", X_Repo_Commit=commit)
        return hub_stand_in.Handler.resolve(handler, name, revision, path)

    def commit_named(repository, revision="main"):
        commits = list(repository.commits)
        return commits[-1] if revision == "main" else next(commit for commit in commits if commit.startswith(revision))

    replaced = {hub_stand_in.Handler.info: info, hub_stand_in.Handler.resolve: resolve}
    routes = {pattern: replaced.get(route, route) for pattern, route in hub_stand_in.ROUTES.items()}
    monkeypatch.setattr(hub_stand_in, "ROUTES", routes)
    monkeypatch.setattr(Repository, "commit", commit_named)
    with stand_in_hub(monkeypatch, tmp_path / "hub") as server:
        server.busy = 0
        server.waits = []
        monkeypatch.setattr(download.time, "sleep", server.waits.append)
        server.repositories[NAME] = Repository(False, {COMMIT: files | described})
        server.repositories["owner/plain"] = Repository(False, {COMMIT: files})
        yield server


def download_as_transformers_does(plain):
    for path in plain.iterdir():
        huggingface_hub.hf_hub_download(NAME, path.name)


def has_prefix(encoder):
    return len(encoder.tokenizer.frame.opening) > 1


def assert_is_whole(encoder):
    assert encoder.manifest.encoder.window == TRAINED_WINDOW
    assert has_prefix(encoder)


def test_a_busy_hub_is_asked_again_when_it_says(hub, plain, tmp_path):
    download_as_transformers_does(plain)
    hub.busy = 3
    assert_is_whole(hub_encoder(NAME, None, tmp_path / "cache"))
    assert hub.waits == [3, 3, 4]


def test_a_partial_download_is_not_taken_for_the_model(hub, plain, tmp_path):
    download_as_transformers_does(plain)
    hub.busy = 4
    with pytest.raises(BranchFitError, match=r"HTTP 429.*to use it as it is, give hf:") as refusal:
        hub_encoder(NAME, None, tmp_path / "cache")
    as_it_is = hub_encoder(str(refusal.value).rpartition("hf:")[2], None, tmp_path / "cache")
    assert as_it_is.manifest.encoder.window == WINDOW
    assert_is_whole(hub_encoder(NAME, None, tmp_path / "cache"))


@pytest.mark.parametrize("failing", ["sentence_bert_config", "1_Pooling", "safetensors"])
def test_a_download_that_broke_off_is_completed(hub, tmp_path, failing):
    hub.refuses = failing
    for hub.busy in (0, 4):
        with pytest.raises(BranchFitError, match="cannot download"):
            hub_encoder(NAME, None, tmp_path / "cache")
    hub.refuses = None
    assert_is_whole(hub_encoder(NAME, None, tmp_path / "cache"))


@pytest.mark.parametrize("name", [NAME, "owner/plain"])
def test_a_whole_download_serves_without_the_hub(hub, tmp_path, name):
    first = hub_encoder(name, None, tmp_path / "cache")
    hub.refuses = "."
    assert hub_encoder(name, None, tmp_path / "another-cache").fingerprint == first.fingerprint


def test_what_release_0_2_cached_serves_until_it_can_be_checked_at_its_own_commit(hub, plain, tmp_path, caplog):
    partial = Checkpoint(f"{NAME}@{COMMIT[:7]}", plain)
    cached_entry(tmp_path / "encoders" / digest(NAME, None)[:32], lambda target: _convert(partial, None, target))
    hub.refuses = "."
    assert hub_encoder(NAME, None, tmp_path).manifest.encoder.window == WINDOW
    assert "until it can be checked" in caplog.text
    hub.refuses = None
    repository = hub.repositories[NAME]
    repository.commits["2" * 40] = repository.files | {"sentence_bert_config.json": b'{"max_seq_length": 30}'}
    assert_is_whole(hub_encoder(NAME, None, tmp_path))


def test_a_proxy_that_cannot_be_used_is_named_without_its_password(hub, monkeypatch, tmp_path):
    monkeypatch.delenv("no_proxy")
    monkeypatch.setenv("all_proxy", f"socks://ann:secret@127.0.0.1:{hub.server_port}")
    with pytest.raises(BranchFitError, match=r"Unknown scheme for proxy URL.*socks://127") as refusal:
        hub_encoder(NAME, None, tmp_path)
    assert "secret" not in str(refusal.value)


@pytest.mark.parametrize(
    ("folder", "file", "content"),
    [
        ("intfloat_multilingual-e5-small", "notes.txt", ""),
        ("models--intfloat--e5-base/snapshots/abc", "notes.txt", ""),
        ("mine", "README.md", "---\nmodel-index:\n- name: multilingual-e5-large\n---\n"),
        ("mine", "README.md", "Text\n\n# E5-small-v2\n"),
    ],
)
def test_a_folder_that_names_e5_anywhere_gets_its_prefix(plain, tmp_path, folder, file, content):
    named = shutil.copytree(plain, tmp_path / folder)
    (named / file).write_text(content)
    # The same files under a name that says nothing must not share its entry in the cache.
    unnamed = shutil.copytree(plain, tmp_path / "other")
    (unnamed / "notes.txt").touch()
    assert not has_prefix(hub_encoder(str(unnamed), None, tmp_path / "cache"))
    assert has_prefix(hub_encoder(str(named), None, tmp_path / "cache"))


def test_e5_is_known_by_its_weights(plain, tmp_path):
    model = transformers.AutoModel.from_pretrained(plain)
    model.get_input_embeddings().weight.data[101, :8] = torch.tensor(prefixes._E5_CLS_EMBEDDINGS["e5-base-v2"])
    model.bfloat16().save_pretrained(shutil.copytree(plain, tmp_path / "mine"))
    assert has_prefix(hub_encoder(str(tmp_path / "mine"), None, tmp_path / "cache"))


@pytest.mark.hub
@pytest.mark.skipif(os.environ.get("BRANCHFIT_TEST_HUB") != "1", reason="set BRANCHFIT_TEST_HUB=1 to download models")
def test_a_saved_copy_of_the_real_e5_gets_its_prefix(tmp_path):
    for library in (transformers.AutoModel, transformers.AutoTokenizer):
        library.from_pretrained("intfloat/e5-small-v2").save_pretrained(tmp_path / "mine")
    copy = hub_encoder(str(tmp_path / "mine"), None, tmp_path / "cache")
    assert [copy.tokenizer.vocabulary[token] for token in copy.tokenizer.frame.opening] == ["[CLS]", "query", ":"]
