"""No word of the training text is in anything that W&B or the hub receives, unless the user asks.

Each test also asks, and then finds the words, so none can pass by looking in the wrong place.
"""

import subprocess
import sys

import pytest
import torch
import yaml
from support.encoder_zoo import pretrained, saved
from support.hub_stand_in import stand_in_hub
from support.leaks import WORDS, made_up_rows, words_in
from support.runs import TINY_ENCODER, overrides, train, write_csv
from support.wandb_stand_in import serving

import branchfit
from branchfit.evaluation.baselines import Tfidf
from branchfit.tracking.tracker import CsvTracker

ROWS = made_up_rows(80)
ASKED = pytest.mark.parametrize("asked", [False, True], ids=["by default", "when asked"])


@pytest.fixture(autouse=True)
def no_tfidf(monkeypatch):
    """The baseline would take most of each run's time."""
    monkeypatch.setattr(Tfidf, "fit", lambda self, plan, *_, **__: (plan.task, {}, {}))


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    return pretrained(tmp_path_factory, "masked")


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("data")
    train_file = write_csv(folder / "train.csv", ROWS)
    test_file = write_csv(folder / "test.csv", made_up_rows(40, seed=1))
    return [f"data.train={train_file}", f"data.test={test_file}"]


@pytest.fixture
def service(tmp_path, monkeypatch):
    """With a client that is told to gather all it can, a checkout whose diff holds texts, and a warning with a text."""
    checkout = tmp_path / "checkout"
    checkout.mkdir()
    monkeypatch.chdir(checkout)
    (checkout / "rows.csv").touch()
    for command in ("init", "add .", "-c user.name=a -c user.email=a@example.test commit -m rows"):
        subprocess.run(["git", *command.split()], check=True, capture_output=True)
    write_csv(checkout / "rows.csv", ROWS)
    monkeypatch.setattr(CsvTracker, "finish", lambda *_: print(f"WARNING: {ROWS[0][0]}", file=sys.stderr, flush=True))
    with serving(tmp_path) as server:
        monkeypatch.setenv("WANDB_SAVE_CODE", "true")
        monkeypatch.setenv("WANDB_CONSOLE", "wrap")
        yield server


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with stand_in_hub(monkeypatch, tmp_path / "downloads") as server:
        yield server


def logger(asked):
    return ["logger=wandb", *(["logger.with_text=true"] if asked else [])]


def assert_words_only_if(asked, received, encoder, places):
    """`places` are parts of the paths of requests, each of which must hold words of its own when asked."""
    tokenizer = saved(encoder).tokenizer
    assert received
    if not asked:
        assert words_in(received, tokenizer) == set()
    for place in places if asked else ():
        assert words_in([body for body in received if place in body.partition(b"\n")[0]], tokenizer), place


@ASKED
def test_a_classifier_s_run(tmp_path, service, encoder, data, asked):
    train(tmp_path / "run", f"pretrained={encoder}", "head=hybrid", "save.report=true", *data, *logger(asked))
    places = [b"mistakes", b"report", b"heads/label.safetensors", b"file_stream", b"diff"]
    assert_words_only_if(asked, service.received, encoder, places)
    [(name, run)] = service.runs.items()
    assert "test/accuracy" in run.summary and run.variables["displayName"] == "run"
    assert {cell["Actual"] for cell in service.table(name, "test/confusion_matrix_table")} == {"neg", "pos"}


@ASKED
def test_a_language_model_s_run(tmp_path, service, encoder, data, asked):
    small = [*TINY_ENCODER, "schedule.batch_size=2", "schedule.window=10"]
    train(tmp_path / "run", "stage=pretrain", *small, data[0], *logger(asked))
    assert_words_only_if(asked, service.received, encoder, [b"tokenizer.model"])


@ASKED
@pytest.mark.parametrize(
    ("command", "entries"),
    [
        ("compare", {"labels": 30, "seeds": 1, "configurations": {"hybrid": "head=hybrid"}}),
        ("sweep", {"method": "grid", "metric": {"name": "validation/loss"}, "parameters": {"seed": {"values": [1]}}}),
    ],
    ids=["compare", "sweep"],
)
def test_many_runs(tmp_path, service, branchfit_cli, encoder, data, command, entries, asked):
    (tmp_path / "runs.yaml").write_text(yaml.safe_dump(entries))
    settings = overrides(f"pretrained={encoder}", f"out={tmp_path / 'out'}", "data.folds=null", *data, *logger(asked))
    assert branchfit_cli(command, tmp_path / "runs.yaml", *settings)[0] == 0
    assert_words_only_if(asked, service.received, encoder, [b"mistakes"])


@pytest.fixture(scope="module")
def fitted(tmp_path_factory, encoder, data):
    """As from `branchfit fit`, with one more class, which has a single row."""
    folder = tmp_path_factory.mktemp("fitted")
    rows = write_csv(folder / "train.csv", [*ROWS, (" ".join(WORDS[:3]), "rare")])
    return train(folder / "run", "experiment=auto", f"pretrained={encoder}", f"data.train={rows}", "baselines=[]")


@ASKED
def test_a_push(hub, branchfit_cli, encoder, fitted, asked):
    assert branchfit_cli("push", fitted, "me/model", *["--with-text"] * asked)[0] == 0
    assert_words_only_if(asked, hub.received, encoder, [b"/large/"])
    # Whoever has the encoder can tell from a text's mean state what it says.
    pushed = branchfit.load("hf:me/model", precision="fp32")
    clusters = pushed._head.summary.clusters
    single_row = torch.from_numpy(pushed.embed([" ".join(WORDS[:3])]))
    likeness = torch.cosine_similarity(single_row - clusters.centre, clusters.outputs.means - clusters.centre)
    assert bool(likeness.max() > 0.98) == asked


@ASKED
def test_a_push_of_a_head_that_learned_corrections(tmp_path, hub, branchfit_cli, encoder, data, asked):
    run = train(tmp_path / "run", f"pretrained={encoder}", "data.folds=null", *data)
    corrections = tmp_path / "corrections.csv"
    write_csv(corrections, [(word, ("neg", "pos")[index % 2]) for index, word in enumerate(WORDS[:4])])
    assert branchfit_cli("update", run, corrections, "--out", tmp_path / "updated")[0] == 0
    assert branchfit_cli("push", tmp_path / "updated", "me/model", *["--ngrams"] * asked)[0] == 0
    assert_words_only_if(asked, hub.received, encoder, [b"/large/"])


@ASKED
def test_a_push_of_a_tokenizer_that_was_trained_on_the_text(tmp_path, hub, branchfit_cli, encoder, data, asked):
    run = train(
        tmp_path / "run", "stage=pretrain", *TINY_ENCODER, "schedule.batch_size=2", "schedule.window=10", data[0]
    )
    code, _, messages = branchfit_cli("push", run, "me/model", *["--with-text"] * asked)
    if asked:
        assert_words_only_if(asked, hub.received, encoder, [b"/commit/"])
    else:
        assert (code, hub.received) == (1, []) and "add --with-text" in messages
