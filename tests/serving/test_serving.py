import json
import shutil
import signal
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import httpx
import pytest
import torch
from support.deployed import ENCODERS, PATIENCE, TEXTS, open_model, random_encoder, random_head, served, wait_until

from branchfit.inference.review import Reviewer
from branchfit.serving.engine import heads as head_folder
from branchfit.serving.engine import readers
from branchfit.serving.engine.jobs import Job, Text, respond
from branchfit.serving.http.server import listen
from branchfit.store.encoder import save_encoder

ODD_NAME = "../<b>zoë</b> 1"
HEADS = {
    "plain": {},
    ODD_NAME: {"labels": ("a", "b", "c"), "layers": {"kind": "mix"}, "head": {"kind": "concat"}},
    "cells": {"layers": {"index": [1], "cells": True}, "head": {"kind": "self_attention", "rows": 3, "att_width": 8}},
}


def with_heads(folder, kind="forward"):
    random_encoder(folder, kind)
    for seed, (name, described) in enumerate(HEADS.items()):
        random_head(folder, name, seed=seed, **described)
    return folder


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return with_heads(tmp_path_factory.mktemp("served"))


@pytest.fixture(scope="module")
def client(model):
    with served(model) as client:
        yield client


def expected(folder, texts, name):
    model = open_model(folder)
    heads = model.load_heads([name])
    documents = [text if isinstance(text, tuple) else (text,) for text in texts]
    return with_unread(texts, heads[name].description.task.predictions(model.logits(documents, heads)[name]))


def with_unread(texts, answers):
    """These encoders know no Chinese."""
    return [
        answer | {"unread": True} if "映画" in text else answer for text, answer in zip(texts, answers, strict=True)
    ]


def close(value, tolerance=1e-4):
    """Nested JSON, with its floats to within the tolerance of fp32."""
    if isinstance(value, dict):
        return {key: close(item, tolerance) for key, item in value.items()}
    if isinstance(value, list):
        return [close(item, tolerance) for item in value]
    return pytest.approx(value, abs=tolerance) if isinstance(value, float) else value


def ask(client, texts, *heads, path="/predict", **options):
    return client.post(path, json={"texts": texts} | ({"heads": heads} if heads else {}), **options)


def predictions(client, texts, *heads):
    response = ask(client, texts, *heads)
    assert response.status_code == 200, response.text
    return response.json()["predictions"]


@contextmanager
def encoder_held(monkeypatch):
    """The encoder waits until the block ends. Gives the batches that it was handed, as lists of jobs."""
    gate, batches, advance = threading.Event(), [], readers.WindowReader.advance

    def held(reader, texts):
        batches.append([text.job for text in texts])
        gate.wait(PATIENCE)
        return advance(reader, texts)

    monkeypatch.setattr(readers.WindowReader, "advance", held)
    try:
        yield batches
    finally:
        gate.set()


def raw_request(client, headers, body=b""):
    connection = socket.create_connection((client.base_url.host, client.base_url.port), PATIENCE)
    connection.sendall(f"POST /predict HTTP/1.1\r\nHost: localhost\r\n{headers}\r\n\r\n".encode() + body)
    return connection


def test_one_head_and_several_answer_as_predict_does(model, client):
    by_head = {name: expected(model, TEXTS, name) for name in HEADS}
    assert len({round(prediction["probabilities"]["pos"], 3) for prediction in by_head["plain"]}) > 5
    assert predictions(client, TEXTS, "plain") == close(by_head["plain"])
    rows = [{"heads": dict(zip(HEADS, row, strict=True))} for row in zip(*by_head.values(), strict=True)]
    assert predictions(client, TEXTS, *HEADS) == close(rows)
    assert predictions(client, [], "plain") == []


def test_explanations_are_those_of_the_model(model, client):
    loaded = open_model(model)
    wanted = loaded.explain([(text,) for text in TEXTS[5:8]], loaded.load_heads())
    [row] = ask(client, TEXTS[5:6], *HEADS, path="/explain").json()["explanations"]
    assert row == close({"heads": {name: wanted[name][0].to_dict() for name in HEADS}})
    found = ask(client, TEXTS[5:8], "plain", path="/explain").json()["explanations"]
    assert found == close([explanation.to_dict() for explanation in wanted["plain"]])


@pytest.mark.parametrize("kind", ENCODERS)
@torch.inference_mode()
def test_texts_that_join_a_batch_under_way_get_their_own_answers(tmp_path, kind):
    model = open_model(with_heads(tmp_path, kind))
    heads, reader, jobs, batch = model.load_heads(), readers.reader_for(model), [], []
    waiting = [(TEXTS[-1 - index % len(TEXTS)], list(HEADS)[index % 3]) for index in range(12)]
    while batch or waiting:
        if waiting:
            text, name = waiting.pop(0)
            jobs.append(Job({name: heads[name]}, [(text,)], model.tokenizer.encode([(text,)])))
            batch.append(Text(jobs[-1], 0))
        whole = reader.advance(batch)
        respond(whole, reader.widths)
        batch = [text for text in batch if text not in whole]
    for job in jobs:
        [(name, logits)] = model.logits(job.documents, job.heads).items()
        assert job.result.result(0) == close([{name: heads[name].description.task.predictions(logits)[0]}])


def test_concurrent_requests_share_a_batch_whichever_heads_they_ask_for(monkeypatch, model, client):
    asked = [(text, list(HEADS)[index % 3]) for index, text in enumerate(TEXTS[:6])]
    with ThreadPoolExecutor(len(asked) + 1) as pool, encoder_held(monkeypatch) as batches:
        pool.submit(predictions, client, [""], "plain")
        wait_until(lambda: batches)
        answers = [pool.submit(predictions, client, [text], name) for text, name in asked]
        wait_until(lambda: len(client.service.batcher._arrived) == len(asked))
    assert len(set(batches[1])) == len(asked)
    assert [found.result() for found in answers] == close([expected(model, [text], name) for text, name in asked])


def test_a_small_request_overtakes_a_large_one(monkeypatch, client):
    with ThreadPoolExecutor(2) as pool, encoder_held(monkeypatch) as batches:
        large = pool.submit(predictions, client, TEXTS[-1:] * 100, "plain")
        wait_until(lambda: batches)
        pool.submit(predictions, client, ["hi"], "cells")
        wait_until(lambda: client.service.batcher._arrived)
    assert len(large.result()) == 100
    assert [len(batch) for batch in batches[:3]] == [64, 1, 64]


@pytest.mark.parametrize(
    ("task", "labels", "keys"),
    [("multi_label", "abc", {"labels", "probabilities"}), ("regression", ["value"], {"value"})],
)
def test_a_prediction_has_its_task_s_shape(single, task, labels, keys):
    random_head(single, task, tuple(labels), task=task)
    with served(single) as client:
        found = predictions(client, TEXTS[:3], task)
        explained = ask(client, TEXTS[:3], task, path="/explain").json()["explanations"]
    assert set(found[0]) == keys
    assert [explanation["prediction"] for explanation in explained] == close(found)
    assert found == close(expected(single, TEXTS[:3], task))


def test_a_text_of_several_fields_is_an_object(single):
    random_head(single, "mail", text=["subject", "body"])
    random_head(single, "reversed", text=["body", "subject"])
    mail = {"body": "Nothing works.", "subject": "Help"}
    with served(single) as client:
        assert predictions(client, [mail], "mail") == close(expected(single, [("Help", "Nothing works.")], "mail"))
        assert "'subject', 'body'" in ask(client, ["Help"], "mail").json()["detail"]
        assert ask(client, [mail], "mail", "reversed").status_code == 422
        assert client.get("/heads").json()["heads"]["mail"] == {
            "task": "single_label",
            "labels": ["neg", "pos"],
            "fields": ["subject", "body"],
        }


@pytest.mark.parametrize("path", ["/predict", "/explain"])
@pytest.mark.parametrize(
    ("body", "status", "cause"),
    [
        (b"", 422, "not JSON"),
        (b'{"texts": ["caf\xe9"]}', 422, "not JSON"),
        (b"[" * 100_000, 422, "not JSON"),
        (b'["a"]', 422, "not a JSON object"),
        (b"{}", 422, "texts: field required"),
        (b'{"texts": "a"}', 422, "valid list"),
        (b'{"texts": ["a"], "head": "plain"}', 422, "head is not"),
        (b'{"texts": ["a"], "heads": []}', 422, "at least 1"),
        (b'{"texts": ["a"], "heads": [1]}', 422, "valid string"),
        (b'{"texts": ["a", null], "heads": ["plain"]}', 422, "text 1 is"),
        (b'{"texts": ["a"]}', 422, "3 heads are loaded"),
        (b'{"texts": ["a"], "heads": ["plain", "nope"]}', 404, "no head 'nope'"),
        (b'{"texts": ["a"], "heads": ["../heads/plain"]}', 404, "no head '../heads/plain'"),
        (b'{"texts": ["a"], "heads": ["\\ud83d"]}', 404, "no head"),
        (b'{"texts": ["a"], "\\ud83d": 1}', 422, "send"),
    ],
    ids=lambda value: str(value)[:50],
)
def test_a_bad_request_is_told_its_cause(client, path, body, status, cause):
    response = client.post(path, content=body)
    assert response.status_code == status
    assert cause in response.json()["detail"]


def test_half_an_emoji_and_a_byte_order_mark_are_taken(client):
    response = client.post("/predict", content=b'\xef\xbb\xbf{"texts": ["cut \\ud83d"], "heads": ["plain"]}')
    assert response.json()["predictions"] == close(predictions(client, ["cut ?"], "plain"))


def test_each_limit_is_named(model):
    limits = {"body_bytes": 500, "texts": 5, "text_tokens": 40, "head_tokens": 100, "scores": 30}
    with served(model, body_seconds=1, **limits) as client:
        assert len(predictions(client, [""] * 5, "plain")) == 5
        refused = {
            "500 bytes": ask(client, ["a" * 500], "plain"),
            "of 500 bytes": client.post("/predict", content=iter([b" " * 300] * 2)),
            "5 texts": ask(client, [""] * 6, "plain"),
            "40 tokens in one text": ask(client, ["a " * 50], "plain"),
            "100 tokens × heads": ask(client, ["a " * 35], *HEADS),
            "30 texts × labels": ask(client, [""] * 5, *HEADS),
            "30 tokens × labels": ask(client, ["a " * 20], "plain", path="/explain"),
        }
        for limit, response in refused.items():
            assert response.status_code == 413
            assert limit in response.json()["detail"]
        for length, status in [(501, b"413"), (100, b"408")]:
            with raw_request(client, f"Content-Length: {length}") as unsent:
                assert unsent.recv(12).split()[1] == status


@pytest.mark.parametrize("limit", [{"queued_requests": 2}, {"queued_bytes": 40}])
def test_a_full_queue_is_503_until_it_drains(monkeypatch, single, limit):
    with served(single, **limit) as client:
        with ThreadPoolExecutor(2) as pool, encoder_held(monkeypatch):
            queued = [pool.submit(ask, client, ["a"]) for _ in range(2)]
            wait_until(lambda: client.service.queued_requests == 2)
            full = ask(client, ["a"])
            assert (full.status_code, full.headers["Retry-After"]) == (503, "1")
            assert client.get("/health").status_code == 200
        assert [response.result().status_code for response in queued] == [200, 200]
        assert ask(client, ["a"]).status_code == 200


def test_work_for_a_client_that_left_is_dropped(monkeypatch, client):
    body = json.dumps({"texts": TEXTS[-1:] * 100, "heads": ["plain"]}).encode()
    with encoder_held(monkeypatch) as batches:
        with raw_request(client, f"Content-Length: {len(body)}", body):
            wait_until(lambda: batches)
        wait_until(batches[0][0].result.cancelled)
    predictions(client, [""], "plain")
    assert [len(batch) for batch in batches[1:]] == [1]


def test_a_fault_in_the_encoder_fails_its_requests_and_not_the_service(monkeypatch, client, caplog):
    with monkeypatch.context() as patch:
        patch.setattr(readers, "run_window", lambda *_: torch.empty(-1))
        assert ask(client, ["a"], "plain").status_code == 500
    assert "negative dimension" in caplog.text
    assert ask(client, ["a"], "plain").status_code == 200


@pytest.mark.parametrize("path", ["/predict", "/explain"])
def test_an_output_that_is_not_finite_is_explained_and_fails_no_other_request(monkeypatch, tmp_path, single, path):
    model, texts = open_model(single), ["a a a", "a film a", "a a a"]
    good, bad = model.tokenizer.encode([(text,) for text in texts[:2]])
    model.encoder.one_way_stacks()[0].embedding.data[list({*bad} - {*good})] = torch.nan
    save_encoder(tmp_path / "broken/encoder", model.encoder, model.tokenizer, "broken", None)
    random_head(tmp_path / "broken", "plain")
    with served(tmp_path / "broken") as client:
        alone = ask(client, texts[:1], path=path).json()
        with ThreadPoolExecutor(4) as pool, encoder_held(monkeypatch) as batches:
            pool.submit(predictions, client, [""])
            wait_until(lambda: batches)
            asked = [pool.submit(ask, client, [text], path=path) for text in texts]
            wait_until(lambda: len(client.service.batcher._arrived) == 3)
    first, failed, last = (response.result() for response in asked)
    assert len(set(batches[1])) == 3
    assert [first.json(), last.json()] == close([alone] * 2)
    assert failed.status_code == 500 and "not a finite number" in failed.json()["detail"]


def test_heads_are_added_replaced_refused_and_removed_while_it_runs(monkeypatch, tmp_path, caplog):
    monkeypatch.setattr(head_folder, "POLL_SECONDS", 0.02)
    folder = random_encoder(tmp_path / "model")
    foreign = random_head(random_encoder(tmp_path / "other", seed=1), "foreign")
    with served(folder) as client:

        def listed(kind):
            return client.get("/heads").json()[kind]

        assert ask(client, TEXTS).status_code == 404
        path = random_head(folder, ODD_NAME)
        wait_until(lambda: ODD_NAME in listed("heads"))
        first, whole = close(expected(folder, TEXTS, ODD_NAME)), path.read_bytes()
        assert predictions(client, TEXTS) == first

        random_head(folder, ODD_NAME, labels=("no", "yes"), seed=1)
        wait_until(lambda: listed("heads")[ODD_NAME]["labels"] == ["no", "yes"])
        second = close(expected(folder, TEXTS, ODD_NAME))
        assert predictions(client, TEXTS) == second

        path.write_bytes(whole[:-50])
        path.with_name("half.safetensors").write_bytes(whole[:-50])
        shutil.copy(foreign, path.parent)
        wait_until(lambda: set(listed("refused")) == {ODD_NAME, "half", "foreign"})
        assert predictions(client, TEXTS) == second
        for name, cause in [("half", "is truncated"), ("foreign", "was trained on another encoder")]:
            response = ask(client, TEXTS, name)
            assert response.status_code == 404
            assert f": {name}.safetensors {cause}" in response.json()["detail"]
            assert f"{name}.safetensors {cause}" in caplog.text

        path.with_name("half.safetensors").write_bytes(whole)
        path.unlink()
        wait_until(lambda: list(listed("heads")) == ["half"])
        assert predictions(client, TEXTS) == first
        assert ask(client, TEXTS, ODD_NAME).status_code == 404
        assert list(listed("refused")) == ["foreign"]


def test_clients_that_name_no_head_keep_theirs_when_a_second_appears(monkeypatch, single, caplog):
    monkeypatch.setattr(head_folder, "POLL_SECONDS", 0.02)
    with served(single) as client:
        before = close(predictions(client, TEXTS))
        for name in ("another", "third"):
            random_head(single, name, labels=("no", "yes"))
            wait_until(lambda name=name: name in client.get("/heads").json()["heads"])
        assert predictions(client, TEXTS) == before
        assert client.get("/heads").json()["default"] == "plain"
        assert caplog.text.count("--default-head") == 1
        (single / "heads/plain.safetensors").unlink()
        wait_until(lambda: client.get("/heads").json()["default"] is None)
        assert "--default-head" in ask(client, TEXTS).json()["detail"]


def test_a_named_default_answers_and_no_other_in_its_place(model, single, branchfit_cli):
    with served(model, default="cells") as client:
        assert predictions(client, TEXTS) == close(expected(model, TEXTS, "cells"))
    with served(single, default="cells") as client:
        assert "no head 'cells'" in ask(client, TEXTS).json()["detail"]
    code, _, error = branchfit_cli("serve", single, "--port", 0, "--default-head", "cells", "--precision", "fp32")
    assert (code, error) == (1, "error: there is no head 'cells': give --default-head 'plain'\n")


def test_min_accuracy_adds_what_the_reviewer_says(tiny_classifier):
    model = open_model(tiny_classifier)
    heads = model.load_heads()
    outputs, reviewer = model.outputs([(text,) for text in TEXTS], heads)["label"], Reviewer(heads["label"], 0.999)
    with served(tiny_classifier) as client:
        found = client.post("/predict", json={"texts": TEXTS, "min_accuracy": 0.999}).json()
        wanted = {
            "predictions": with_unread(TEXTS, reviewer.predictions(outputs)),
            "notices": {"label": reviewer.notice},
        }
        # This model's states are so alike that its novelty magnifies rounding errors.
        assert found == close(wanted, 0.05)
        assert {"review", "novelty"} < set(found["predictions"][0])
        assert ask(client, TEXTS).json() == close({"predictions": expected(tiny_classifier, TEXTS, "label")})


@pytest.mark.parametrize(
    ("path", "accuracy", "cause"),
    [
        ("/predict", 0.9, "does not suit the head 'plain'"),
        ("/predict", 95, "less than 1"),
        ("/predict", 0, "greater than 0"),
        ("/explain", 0.9, "min_accuracy is not"),
    ],
)
def test_a_review_that_cannot_be_given_is_told_why(client, path, accuracy, cause):
    response = client.post(path, json={"texts": ["a"], "heads": ["plain"], "min_accuracy": accuracy})
    assert response.status_code == 422 and cause in response.json()["detail"]


def test_a_file_is_not_read_while_it_changes(single):
    folder, whole = head_folder.HeadFolder(open_model(single)), (single / "heads/plain.safetensors").read_bytes()
    for size in (10, 100, len(whole)):
        (single / "heads/new.safetensors").write_bytes(whole[:size])
        folder.refresh()
        assert (list(folder.heads.loaded), folder.heads.refused) == (["plain"], {})
    folder.refresh()
    assert list(folder.heads.loaded) == ["new", "plain"]


def example(client, path="/predict", **options):
    body = client.get("/openapi.json", **options).json()["paths"][path]["post"]["requestBody"]
    return body["content"]["application/json"]["example"]


@pytest.mark.parametrize("fields", [["text"], ["subject", "body"]])
def test_the_example_request_is_answered_when_several_heads_are_loaded(single, fields):
    random_head(single, "first", text=fields)
    with served(single) as client:
        for path in ("/predict", "/explain"):
            assert client.post(path, json=example(client, path)).status_code == 200


def test_the_example_names_no_head_to_those_who_may_not_list_them(model, client):
    assert example(client, headers={"Host": "example.test"})["heads"][0] not in HEADS
    with served(model, token="s3cret") as guarded:
        assert example(guarded)["heads"][0] not in HEADS


def test_a_token_guards_all_but_health_and_the_pages(single):
    with served(single, token="s3cret") as client:
        for headers in [{}, {"Authorization": "Bearer wrong"}, {"Authorization": b"Bearer \xe9"}]:
            responses = [ask(client, ["a"], path=path, headers=headers) for path in ("/predict", "/explain")]
            assert [each.status_code for each in (*responses, client.get("/heads", headers=headers))] == [401] * 3
        assert ask(client, ["a"], headers={"Authorization": "Bearer s3cret", "Host": "example.test"}).status_code == 200
        assert [client.get(path).status_code for path in ("/", "/docs", "/health")] == [200] * 3
        assert client.get("/openapi.json").json()["paths"]["/predict"]["post"]["security"] == [{"HTTPBearer": []}]


@pytest.mark.parametrize(
    ("host", "status"),
    [("localhost:9", 200), ("[::1]:80", 200), ("example.test", 403), ("localhost.example.test", 403)],
)
def test_without_a_token_a_foreign_host_name_is_refused(client, host, status):
    assert client.get("/heads", headers={"Host": host}).status_code == status


def test_shutdown_finishes_the_requests_under_way(monkeypatch, single):
    with served(single) as client:
        with ThreadPoolExecutor(1) as pool, encoder_held(monkeypatch) as batches:
            under_way = pool.submit(predictions, client, TEXTS)
            wait_until(lambda: batches)
            client.server.should_exit = True
            wait_until(lambda: not client.server.servers[0].is_serving())
        assert under_way.result() == close(expected(single, TEXTS, "plain"))


@pytest.mark.skipif(sys.platform == "win32", reason="needs SIGTERM")
def test_the_command_serves_on_loopback_and_ends_cleanly(monkeypatch, single):
    monkeypatch.setenv("BRANCHFIT_TOKEN", "s3cret")
    script = "import sys, atexit; atexit.register(lambda: print(*sys.modules)); import branchfit.__main__"
    words = [sys.executable, "-c", script, "serve", single, "--port", "0", "--precision", "fp32"]
    with subprocess.Popen(words, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        try:
            line = process.stderr.readline()
            assert line.startswith("Serving 1 head at http://127.0.0.1:")
            with httpx.Client(base_url=line.split()[-1], timeout=PATIENCE, trust_env=False) as client:
                assert ask(client, TEXTS).status_code == 401
                client.headers["Authorization"] = "Bearer s3cret"
                assert predictions(client, TEXTS) == close(expected(single, TEXTS, "plain"))
            process.send_signal(signal.SIGTERM)
            modules, messages = process.communicate(timeout=PATIENCE)
        finally:
            process.kill()
    assert (process.returncode, messages) == (0, "")
    assert "fastapi" in modules.split()
    assert not {"pytorch_lightning", "torchmetrics", "hydra", "datasets", "wandb"} & set(modules.split())


def test_a_taken_port_an_empty_token_and_a_missing_extra_get_one_line(monkeypatch, single, branchfit_cli):
    with listen("127.0.0.1", 0) as taken:
        arguments = ("serve", single, "--port", taken.getsockname()[1])
        found = {"change --host or --port": branchfit_cli(*arguments)}
        monkeypatch.setenv("BRANCHFIT_TOKEN", "")
        found["the token is empty"] = branchfit_cli(*arguments)
        monkeypatch.setitem(sys.modules, "fastapi_offline", None)
        found["[serve]"] = branchfit_cli(*arguments)
    for cause, (code, _, error) in found.items():
        assert (code, len(error.splitlines())) == (1, 1)
        assert cause in error
