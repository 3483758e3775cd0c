import json
import os
import random
import shutil
import sqlite3
import subprocess
import threading
from contextlib import closing, contextmanager
from itertools import count

import httpx
import numpy as np
import pytest
from starlette.exceptions import HTTPException
from support.deployed import PATIENCE, TEXTS, open_model, random_encoder, random_head, served, wait_until
from support.encoder_zoo import hub_folder, saved
from support.feedback import as_owner, contents, learned, predicted, scores, state, teach
from support.forked_commands import forked_commands

from branchfit.inference.updating import updated_head
from branchfit.nn.adapter import Adapter, AdapterLayout
from branchfit.serving.engine import readers
from branchfit.serving.http.feedback import _cells
from branchfit.serving.learning import heads as learned_heads
from branchfit.serving.learning import refitter, store
from branchfit.store.encoder import save_encoder
from branchfit.store.head import SavedHead, head_path, save_head
from branchfit.tasks.multi_label import MultiLabel
from branchfit.tasks.single_label import SingleLabel

pytestmark = pytest.mark.usefixtures("prompt")
KILLS = 20 if "BRANCHFIT_KILLS" in os.environ else 2
SOME = TEXTS[:4]


@pytest.fixture
def learn(tmp_path):
    return tmp_path / "learned"


@pytest.fixture
def client(single, learn):
    with served(single, learn=learn) as client:
        yield as_owner(client, learn)


def same(first, second):
    return np.allclose(first, second, atol=1e-4)


def labels_of(client, head, texts=SOME):
    return [own["label"] for own in predicted(client, head, texts)]


def opposite(client, head="plain", texts=SOME):
    return [{"neg": "pos", "pos": "neg"}[label] for label in labels_of(client, head, texts)]


def stored(learn):
    with closing(sqlite3.connect(learn / store.DATABASE)) as database:
        rows = database.execute("SELECT name, text, label FROM corrections JOIN heads ON heads.id = head").fetchall()
    return [(name, *json.loads(text), json.loads(label)) for name, text, label in rows]


@contextmanager
def refits_held(monkeypatch):
    """Gives the labels of each refit that has begun."""
    gate, begun = threading.Event(), []

    def held(head, tokens, outputs, cells, redefine):
        begun.append(cells)
        gate.wait(PATIENCE)
        return updated_head(head, tokens, outputs, cells)

    monkeypatch.setattr(refitter, "updated_head", held)
    try:
        yield begun
    finally:
        gate.set()


def test_a_user_s_head_learns_and_no_other_head_or_file_moves(single, learn, client):
    files, base, wanted = contents(single), scores(client, "plain"), opposite(client)
    learned(client, "../<b>bob</b> 1", TEXTS[4:6], opposite(client, texts=TEXTS[4:6]))
    bob = scores(client, "../<b>bob</b> 1")
    found = learned(client, "anna", SOME, wanted)
    assert labels_of(client, "anna") == wanted
    assert same(scores(client, "plain"), base) and same(scores(client, "../<b>bob</b> 1"), bob) and not same(bob, base)
    assert (found["version"], [own["corrections"] for own in found["versions"]]) == (1, [0, 4])
    assert client.post("/predict", json={"texts": TEXTS}).json()["predictions"] == predicted(client, "plain")
    assert contents(single) == files

    model = open_model(single)
    heads, documents = model.load_heads(), [(text,) for text in TEXTS]
    outputs = model.outputs(documents[:4], heads)["plain"]
    heads["direct"] = updated_head(heads["plain"], model.tokenizer.encode(documents[:4]), outputs, wanted)
    heads["filed"] = model.load_head(learn / found["versions"][1]["file"])
    logits = model.logits(documents, heads)
    assert same(logits["filed"].softmax(1), scores(client, "anna"))
    np.testing.assert_allclose(logits["direct"].softmax(1), scores(client, "anna"), atol=0.01)


def test_feedback_shares_a_refit_reads_each_text_once_and_keeps_its_latest_label(monkeypatch, client):
    read, advance = set(), readers.WindowReader.advance
    monkeypatch.setattr(readers.WindowReader, "advance", lambda own, texts: read.update(texts) or advance(own, texts))
    monkeypatch.setattr(refitter, "_TEXTS_A_TURN", 1)
    with refits_held(monkeypatch) as begun:
        teach(client, "anna", ["a", "b"], ["neg", "neg"])
        wait_until(lambda: begun)
        answers = [teach(client, "anna", [text], ["pos"]).json() for text in "ac"]
        assert [(own["version"], own["pending"]) for own in answers] == [(0, 3), (0, 4)]
        assert same(scores(client, "anna"), scores(client, "plain"))
    assert learned(client, "anna")["version"] == 2
    assert begun == [["neg", "neg"], ["neg", "pos", "pos"]]
    assert sum(text.job.raw for text in read) == 4


def test_one_of_the_model_s_heads_learns_and_those_started_from_it_do_not_follow(single, learn):
    with served(single, learn=learn) as client:
        as_owner(client, learn)
        original, wanted = scores(client, "plain"), opposite(client)
        learned(client, "early", ["a"], ["neg"])
        learned(client, "plain", SOME, wanted, base=None)
        learned(client, "late", ["a"], ["neg"])
        assert labels_of(client, "plain") == wanted
        before = {name: scores(client, name) for name in ("early", "late")}
        taught = scores(client, "plain")
        assert client.delete("/feedback?head=plain").json() == {"deleted": "plain"}
        assert same(scores(client, "plain"), original)
    with served(single, learn=learn) as client:
        as_owner(client, learn)
        for name, start in [("early", original), ("late", taught)]:
            learned(client, name, ["a"], ["neg"])
            assert same(scores(client, name), before[name])
            client.post("/restore", json={"head": name, "version": 0})
            assert same(scores(client, name), start)


@pytest.mark.parametrize(
    ("task", "labels", "given", "kept"),
    [
        ("multi_label", "abc", [["c", "a", "a"], []], [["a", "c"], []]),
        ("regression", ["value"], [9, -9.5], ["9.0", "-9.5"]),
    ],
)
def test_every_task_learns_from_texts_of_several_fields(single, learn, task, labels, given, kept):
    random_head(single, task, tuple(labels), task=task, text=["subject", "body"])
    texts = [{"subject": "Hi", "body": text} for text in TEXTS[:2]]
    with served(single, learn=learn) as client:
        learned(client, "anna", texts, given, base=task)
        before, after = (predicted(client, name, texts) for name in (task, "anna"))
        assert teach(client, "anna", texts, ["d", "d"], base=task).status_code == 422
        assert teach(client, "anna", texts, given, base=task, redefine=["value"]).status_code == 422
    assert [row[-1] for row in stored(learn)] == kept
    if task == "regression":
        assert after[0]["value"] > before[0]["value"] and after[1]["value"] < before[1]["value"]
    else:
        assert [own["labels"] for own in after] == kept != [own["labels"] for own in before]


def test_heads_share_their_base_s_adapter_also_after_a_restart(tmp_path, tmp_path_factory, learn):
    found = saved(f"hf:{hub_folder(tmp_path_factory, 'masked')}")
    save_encoder(tmp_path / "model/encoder", found.load(), found.tokenizer, "random", None)
    random_head(folder := tmp_path / "model", "plain")
    model = open_model(folder)
    head = model.load_heads()["plain"]
    layout = AdapterLayout(rank=2, targets=model.encoder.adapter_targets(head.readout.selection))
    head.readout.read_through(Adapter(layout))
    save_head(
        head_path(folder, "plain"), SavedHead(head.description.model_copy(update={"adapter": layout}), head.readout)
    )
    for user in ("anna", "bob"):
        with served(folder, learn=learn) as client:
            learned(client, user, SOME, wanted := opposite(client))
            assert labels_of(client, "anna") == wanted
            [adapter] = {own.readout.selection.adapter for own in client.service.heads.loaded.values()}
            assert adapter.layout == layout


REFUSED = [
    ({"labels": ["happy"]}, 422, "label 0, 'happy', is unknown: use 'neg' or 'pos'"),
    ({"texts": ["a", "b"], "labels": ["pos", None]}, 422, "label 1 is empty"),
    ({"labels": [["neg", "pos"]]}, 422, "is a list"),
    ({"labels": [{"a": "b"}]}, 422, "label 0"),
    ({"labels": ["\ud83d"]}, 422, "half a character"),
    ({"labels": []}, 422, "1 texts and 0 labels"),
    ({"texts": [], "labels": []}, 422, "at least 1"),
    ({"texts": [None]}, 422, "text 0 is"),
    ({"texts": ["a", " \n"], "labels": ["pos", "pos"]}, 422, "text 1 is blank"),
    ({"head": ""}, 422, "head:"),
    ({"head": "\ud83d"}, 422, "send"),
    ({"head": "a" * 300}, 422, "too long"),
    ({"heads": ["anna"]}, 422, "heads is not"),
    ({"base": None}, 404, 'start it from another with "base"'),
    ({"base": "nope"}, 404, "no head 'nope'"),
    ({"redefine": ["pos", "happy"]}, 422, "redefine names 'happy', which is unknown: use 'neg' or 'pos'"),
    ({"redefine": "pos"}, 422, "redefine"),
    ({"head": "plain", "base": None}, 403, "takes a token"),
    ({"head": "anna", "base": "anna"}, 409, "exists"),
    ({"texts": ["a"] * 4, "labels": ["pos"] * 4}, 413, "3 texts of feedback"),
    ({"texts": ["a " * 30]}, 413, "20 tokens"),
    ({"texts": [" " * 100_001]}, 413, "100,000 characters"),
    ({}, 409, "1 heads have feedback"),
]


def test_feedback_reads_numbers_as_update_does_and_never_takes_flags_for_classes():
    assert _cells([1, 2.0], SingleLabel(labels=("1.0", "2.0"))) == ["1.0", "2.0"]
    numbered = MultiLabel(labels=("0", "1", "2"))
    assert _cells([[1, 0], []], numbered) == [["0", "1"], []]
    with pytest.raises(HTTPException, match="a 0 or 1 for each class"):
        _cells([[1, 0, 1]], numbered)


def test_refused_feedback_is_told_its_cause_and_changes_nothing(single, learn):
    limits = {"feedback_texts": 3, "feedback_text_tokens": 20}
    with served(single, learn=learn, **limits) as client:
        learned(client, "anna", ["a"], ["pos"])
        before, good = contents(learn), {"head": "bob", "base": "plain", "texts": ["a"], "labels": ["pos"]}
        for changes, status, cause in REFUSED:
            client.service.learned._most_heads = 9 if changes else 1
            response = client.post("/feedback", content=json.dumps(good | changes))
            assert (response.status_code, cause in response.json()["detail"]) == (status, True), response.text
        for headers in [{"Sec-Fetch-Site": "cross-site"}, {"Origin": "http://example.test"}, {"Origin": "null"}]:
            assert client.post("/feedback", json=good, headers=headers).status_code == 403
        as_owner(client, learn)
        assert "?head=" in client.get("/feedback").json()["detail"]
        assert client.delete("/feedback?head=plain").status_code == 404
        assert "choose from 0, 1" in client.post("/restore", json={"head": "anna", "version": 2}).json()["detail"]
        assert contents(learn) == before and list(client.get("/heads").json()["heads"]) == ["anna", "plain"]
        own_page = {"Origin": str(client.base_url).rstrip("/")}
        half_an_emoji = json.dumps(good | {"head": "anna", "texts": ["cut \ud83d\0"]})
        assert client.post("/feedback", content=half_an_emoji, headers=own_page).status_code == 200


def test_feedback_past_the_rate_is_refused_and_a_refusal_costs_nothing(monkeypatch, single, learn):
    def full(*_):
        raise sqlite3.OperationalError("No space left on device")

    with served(single, learn=learn, feedback_a_minute=2) as client:
        with monkeypatch.context() as patch:
            patch.setattr(store, "_json", full)
            refused = teach(client, "anna", ["a", "b"], ["pos", "pos"])
        assert refused.status_code == 507
        assert refused.json()["detail"] == "cannot write to the learn folder (the disk is full): free some space"
        assert "anna" not in client.get("/heads").json()["heads"]
        assert teach(client, "anna", ["a", "b"], ["pos", "pos"]).status_code == 200
        refused = teach(client, "anna", ["c", "d"], ["pos", "pos"])
        assert refused.status_code == 429 and "2 texts a minute" in refused.json()["detail"]
        assert 0 < int(refused.headers["Retry-After"]) <= 60
        assert teach(client, "bob", ["c", "d"], ["pos", "pos"]).status_code == 429
        assert teach(as_owner(client, learn), "bob", ["e"], ["pos"]).status_code == 200
        assert teach(client, "carl", ["c", "d"], ["pos", "pos"]).status_code == 429
    assert sorted(text for _, text, _ in stored(learn)) == ["a", "b", "e"]


def test_without_a_folder_the_routes_are_off(single):
    with served(single) as client:
        for response in (teach(client, "plain", ["a"], ["pos"]), client.post("/restore"), client.delete("/feedback")):
            assert response.status_code == 404 and "--learn" in response.json()["detail"]
        assert not {"/feedback", "/restore"} & set(client.get("/openapi.json").json()["paths"])


def test_the_example_requests_are_answered(client):
    paths = client.get("/openapi.json").json()["paths"]
    for path in ("/feedback", "/restore"):
        example = paths[path]["post"]["requestBody"]["content"]["application/json"]["example"]
        assert client.post(path, json=example).status_code == 200


@pytest.mark.parametrize("step", ["fit", "file"])
def test_a_failed_refit_is_shown_and_leaves_the_old_head_until_one_succeeds(monkeypatch, client, learn, caplog, step):
    def failing(*arguments, **options):
        if step == "fit":
            raise RuntimeError("no memory")
        head = updated_head(*arguments, **options)
        head.readout.calibration = head.readout.calibration * np.nan
        return head

    learned(client, "anna", ["a"], ["pos"])
    old, files = scores(client, "anna"), [*(learn / "versions").iterdir()]
    with monkeypatch.context() as patch:
        patch.setattr(refitter, "updated_head", failing)
        patch.setattr(learned_heads, "MOST_CORRECTIONS", 4)
        teach(client, "anna", SOME, wanted := opposite(client))
        wait_until(lambda: state(client, "anna")["error"])
        assert same(scores(client, "anna"), old) and [*(learn / "versions").iterdir()] == files
        assert {"fit": "no memory", "file": "not finite"}[step] in caplog.text
        lines = client.get("/metrics").text.splitlines()
        assert {"branchfit_failing_heads 1.0", "branchfit_pending_corrections 4.0"} < {*lines}
        assert 'branchfit_refits_total{outcome="failed"} 1.0' in lines
        assert "4 corrections of 'anna' are not learned yet" in teach(client, "anna", ["b"], ["pos"]).text
    monkeypatch.setattr(refitter, "RETRY_SECONDS", 0)
    wait_until(lambda: not state(client, "anna")["error"])
    assert labels_of(client, "anna") == wanted


def test_restoring_takes_back_later_feedback_and_can_be_undone_until_more_arrives(single, learn):
    def restore(version):
        return client.post("/restore", json={"head": "anna", "version": version})

    with served(single, learn=learn) as client:
        learned(as_owner(client, learn), "anna", SOME, good := opposite(client))
        first = scores(client, "anna")
        learned(client, "anna", [*SOME, "spam"], [*opposite(client, "anna"), "pos"])
        second = scores(client, "anna")
        for version, wanted in [(1, first), (2, second), (1, first)]:
            assert restore(version).json()["version"] == version
            assert same(scores(client, "anna"), wanted) and not same(first, second)
    with served(single, learn=learn) as client:
        assert same(scores(as_owner(client, learn), "anna"), first)
        found = learned(client, "anna", SOME[:1], good[:1])
        assert [(own["version"], own["corrections"]) for own in found["versions"]] == [(0, 0), (1, 4), (3, 4)]
        assert labels_of(client, "anna") == good and restore(2).status_code == 404
    assert {row[1:] for row in stored(learn)} == {*zip(SOME, good, strict=True)}


@pytest.mark.parametrize("action", ["restore", "delete"])
def test_a_refit_under_way_does_not_undo_a_restore_or_a_deletion(monkeypatch, client, learn, action):
    with refits_held(monkeypatch) as begun:
        teach(client, "anna", SOME, opposite(client))
        wait_until(lambda: begun)
        if action == "delete":
            client.delete("/feedback?head=anna")
            teach(client, "anna", ["a"], ["pos"])
        client.post("/restore", json={"head": "anna", "version": 0}).raise_for_status()
    learned(client, "bob", ["a"], ["pos"])
    assert state(client, "anna")["version"] == 0 and same(scores(client, "anna"), scores(client, "plain"))
    assert len([*(learn / "versions").iterdir()]) == 1


def test_versions_and_corrections_are_bounded_but_an_earlier_day_s_version_stays(monkeypatch, client, learn):
    monkeypatch.setattr(store, "KEPT_VERSIONS", 2)
    monkeypatch.setattr(store, "MOST_CORRECTIONS", 2)
    for text in "abcdefgh":
        found = learned(client, "anna", [text], ["pos"])
        with closing(sqlite3.connect(learn / store.DATABASE)) as database, database:
            database.execute("UPDATE versions SET time = '2020-01-01T00:00:00Z' WHERE number <= 2")
    assert [(own["version"], own["corrections"]) for own in found["versions"]] == [(0, 0), (2, 2), (7, 2), (8, 2)]
    assert {learn / own["file"] for own in found["versions"][1:]} == {*(learn / "versions").iterdir()}
    assert sorted(text for _, text, _ in stored(learn)) == [*"abfgh"]


def test_a_deleted_head_leaves_no_trace_in_the_folder(client, learn):
    secrets = [f"my pin is 4711 {'and so on ' * size}4711" for size in (0, 10, 600)]
    for secret in secrets:
        learned(client, "annabel", [secret], ["pos"])
        learned(client, "bob", [secret.replace("4711", "none")], ["neg"])
    bob, files = scores(client, "bob"), [own["file"] for own in state(client, "bob")["versions"][1:]]
    predicted(client, "annabel")
    assert b"pin is 4711" in (learn / store.DATABASE).read_bytes() and "annabel" in client.get("/metrics").text
    assert client.delete("/feedback?head=annabel").status_code == 200
    left = contents(learn)
    assert set(left) - {learn / ".lock"} == {learn / name for name in (store.DATABASE, store.OWNER_TOKEN, *files)}
    assert not [word for word in (b"is 4711", b"on 4711", b"annabel") for content in left.values() if word in content]
    assert "annabel" not in client.get("/heads").text + client.get("/metrics").text
    assert client.get("/feedback?head=annabel").status_code == 404 and same(scores(client, "bob"), bob)


def test_heads_follow_their_base_s_file_as_far_as_their_feedback_fits_it(single, learn, caplog):
    with served(single, learn=learn) as client:
        learned(client, "anna", SOME, ["neg", "pos", "pos", "pos"])
        random_head(single, "plain", labels=("other", "pos"), seed=1)
        wait_until(lambda: state(client, "anna")["version"] == 2)
        assert [state(client, "anna")["versions"][-1][key] for key in ("corrections", "left_out")] == [3, 1]
        assert list(predicted(client, "anna")[0]["probabilities"]) == ["other", "pos"]
        assert "lacks the class 'neg'" in caplog.text and "`branchfit update`" in caplog.text
        last, fitting = scores(client, "anna"), (single / "heads/plain.safetensors").read_bytes()

        path = random_head(single, "plain", labels=("value",), task="regression")
        wait_until(lambda: "another task" in str(state(client, "anna")["error"]))
        assert teach(client, "anna", ["a"], ["pos"]).status_code == 409
        path.unlink()
        wait_until(lambda: "is not loaded" in teach(client, "anna", ["a"], ["pos"]).text)
        assert same(scores(client, "anna"), last)
        assert client.post("/predict", json={"texts": ["a"]}).status_code == 422, "anna's head is no one's default"
        path.write_bytes(fitting)
    with served(single, learn=learn) as client:
        learned(client, "bob", ["a"], ["pos"])
        assert state(client, "anna")["version"] == 2


def test_a_restart_learns_what_was_pending_remakes_a_damaged_file_and_removes_strays(
    monkeypatch, single, learn, caplog
):
    with served(single, learn=learn) as client:
        found = learned(client, "anna", SOME, wanted := opposite(client))
        before = scores(client, "anna")
    with monkeypatch.context() as patch:
        patch.setattr(refitter, "PAUSE_SECONDS", PATIENCE)
        (learn / found["versions"][1]["file"]).write_bytes(b"cut short")
        (stray := learn / "versions/9-1.safetensors").write_bytes(b"from a kill")
        with served(single, learn=learn) as client:
            assert teach(client, "bob", SOME, wanted).json()["pending"] == 4
            assert "damaged" in client.get("/heads").json()["refused"]["anna"] and "damaged" in caplog.text
    with served(single, learn=learn) as client:
        wait_until(lambda: state(client, "anna")["version"] == 2)
        learned(client, "bob")
        assert same(scores(client, "anna"), before) and same(scores(client, "bob"), before) and not stray.exists()


def test_a_folder_that_does_not_suit_gets_one_line(tmp_path, single, learn, branchfit_cli):
    def refusal(folder, model=single):
        code, _, error = branchfit_cli("serve", model, "--port", 0, "--precision", "fp32", "--learn", folder)
        assert (code, len(error.splitlines())) == (1, 1)
        return error

    with served(single, learn=learn):
        assert "another service" in refusal(learn)
    assert "another encoder" in refusal(learn, random_encoder(tmp_path / "other", seed=1))
    assert "inside the model's folder" in refusal(single / "learned") and not (single / "learned").exists()
    assert "holds other files" in refusal(tmp_path / "other")
    assert "cannot use" in refusal(learn / store.DATABASE)
    with closing(sqlite3.connect(learn / store.DATABASE)) as database:
        database.execute("PRAGMA user_version = 3")
    assert "upgrade BranchFiT" in refusal(learn)
    shutil.copy(single / "heads/plain.safetensors", learn / store.DATABASE)
    assert "is damaged" in refusal(learn)


@pytest.mark.slow
def test_kills_lose_no_acknowledged_feedback(single, learn):
    draw, numbers, acknowledged = random.Random(0), count(), set()
    # With no pause, so that kills also fall within refits.
    setup = "import branchfit.serving.learning.refitter as r; r.PAUSE_SECONDS = 0.01"
    arguments = "serve", single, "--port", "0", "--precision", "fp32", "--learn", learn
    with forked_commands("branchfit.serving.http.app", setup=setup, stderr=subprocess.PIPE) as commands:
        for _ in range(KILLS):
            with commands.killable(*arguments) as (kill, lines):
                line = next(lines)
                assert line.startswith("Serving"), line
                killer = threading.Timer(draw.uniform(0, 1), kill)
                connection = {"base_url": line.split()[-1], "timeout": PATIENCE, "trust_env": False, "verify": False}
                with httpx.Client(**connection) as client, pytest.raises(httpx.TransportError):
                    for number in numbers:
                        user, text, label = f"user{number % 5}", f"text {number}", draw.choice(["neg", "pos"])
                        teach(client, user, [text], [label]).raise_for_status()
                        acknowledged.add((user, text, label))
                        if not killer.ident:
                            killer.start()
    with served(single, learn=learn) as client:
        rows = stored(learn)
        assert len(acknowledged) >= KILLS and acknowledged <= {*rows}
        for user in {row[0] for row in rows}:
            assert learned(client, user)["versions"][-1]["corrections"] == sum(row[0] == user for row in rows)
    print(f"{KILLS} kills, {len(acknowledged)} corrections acknowledged, {len(rows)} stored")
