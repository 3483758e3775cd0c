"""Fairness, counted in the tokens that the encoder reads and not in seconds."""

import numpy as np
import pytest
import torch
from support.deployed import PATIENCE, TEXTS, open_model, random_encoder, random_head
from support.encoder_zoo import hub_folder, saved

from branchfit.nn.encoders.compiled import CompiledEncoder
from branchfit.serving.engine import batcher, readers
from branchfit.serving.engine.jobs import Job
from branchfit.store.encoder import save_encoder


@pytest.fixture(scope="module", params=["lstm", "masked", "causal"])
def model(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("queue")
    if request.param == "lstm":
        random_encoder(folder)
    else:
        found = saved(f"hf:{hub_folder(tmp_path_factory, request.param)}")
        save_encoder(folder / "encoder", found.load(), found.tokenizer, "random", None)
    random_head(folder, "plain")
    random_head(folder, "mixed", layers={"kind": "mix"})
    return open_model(folder)


def job_of(model, documents, heads=("plain",)):
    return Job(model.load_heads(heads), documents, model.tokenizer.encode(documents))


def text_of(model, tokens):
    [sentence] = model.tokenizer.encode([("a fine film, " * 10,)])
    return ("a fine film, " * (10 * tokens // len(sentence)),)


def assert_answered_as_by_the_model(model, job):
    for name, logits in model.logits(job.documents, job.heads).items():
        found = [list(row[name]["probabilities"].values()) for row in job.result.result(PATIENCE)]
        np.testing.assert_allclose(found, logits.softmax(1), atol=1e-4)


@pytest.mark.parametrize(
    ("requests", "texts", "tokens", "held"),
    [(2, 32, 500, 250_000), (80, 1, 400, 250_000), (2, 32, 500, 4_000)],
    ids=["all places taken", "more requests than places", "all memory taken"],
)
def test_a_short_request_waits_for_a_tenth_of_the_long_ones_at_most(monkeypatch, model, requests, texts, tokens, held):
    monkeypatch.setattr(batcher, "_HELD_TOKENS", held)
    monkeypatch.setattr(batcher, "_MOST_SPARED", held // 5)
    queue, calls, waits = batcher.Batcher(readers.reader_for(model)), [], []
    long = [job_of(model, [text_of(model, tokens)] * texts) for _ in range(requests)]
    short = [job_of(model, [("So good.",)]) for _ in range(4)]
    coming, lstm, embed = list(short), readers.run_window, torch.nn.Embedding.forward

    def reading(inputs):
        """Each short request comes at the worst time: just after a full step has begun."""
        if coming and len(waits) == len(short) - len(coming) and inputs.shape[0] * inputs.shape[1] > 500:
            before = len(calls)
            coming[-1].result.add_done_callback(lambda _: waits.append(sum(calls[before:])))
            queue.submit(coming.pop())
        calls.append(inputs.shape[0] * inputs.shape[1])
        return inputs

    monkeypatch.setattr(readers, "run_window", lambda inputs, *rest: lstm(reading(inputs), *rest))
    if isinstance(model.encoder, CompiledEncoder):

        def read(documents, layers):
            reading(np.concatenate([own.ids for own in documents])[None])
            return CompiledEncoder.read(model.encoder, documents, layers)

        monkeypatch.setattr(model.encoder, "read", read)
    elif not model.encoder.one_way_stacks():
        words = model.encoder.model.get_input_embeddings()
        monkeypatch.setattr(words, "forward", lambda ids: embed(words, reading(ids)))
    for job in long:
        queue.submit(job)
    with queue.running():
        for job in long + short:
            job.result.result(PATIENCE)
    assert len(waits) == 4 and max(waits) <= sum(calls) / 10
    for job in (long[0], long[-1], short[0]):
        assert_answered_as_by_the_model(model, job)


def test_a_text_longer_than_a_step_lets_others_pass_and_gets_the_models_answer(model):
    queue, order = batcher.Batcher(readers.reader_for(model)), []
    jobs = [job_of(model, [text_of(model, 5000)], ["plain", "mixed"]), job_of(model, [(text,) for text in TEXTS])]
    for job in jobs:
        job.result.add_done_callback(lambda _, job=job: order.append(job))
        queue.submit(job)
    with queue.running():
        for job in jobs:
            assert_answered_as_by_the_model(model, job)
    assert order == jobs[::-1]


def test_a_head_with_one_text_answers_at_once_and_one_with_several_takes_them_together(monkeypatch, model):
    queue, passes, respond = batcher.Batcher(readers.reader_for(model)), [], batcher.respond

    def noting(texts, widths):
        passes.append({text.job for text in texts})
        respond(texts, widths)

    monkeypatch.setattr(batcher, "respond", noting)
    jobs = [job_of(model, [("So good.",)], [name]) for name in ("plain", "mixed", "plain")]
    for job in jobs:
        queue.submit(job)
    with queue.running():
        for job in jobs:
            assert_answered_as_by_the_model(model, job)
    assert [own for own in passes if own] == [{jobs[1]}, {jobs[0], jobs[2]}]


def test_long_texts_that_end_together_go_to_their_own_heads_in_separate_steps(tmp_path):
    folder, names = random_encoder(tmp_path), ("first", "second", "third")
    for name in names:
        random_head(folder, name)
    model = open_model(tmp_path)
    queue = batcher.Batcher(reader := readers.reader_for(model))
    reader.step_tokens, step, answered = 100, queue._step, []
    jobs = [job_of(model, [text_of(model, 1000)], [name]) for name in names]

    def counting(batch):
        step(batch)
        answered.append(sum(job.result.done() for job in jobs))

    queue._step = counting
    for job in jobs:
        queue.submit(job)
    with queue.running():
        for job in jobs:
            assert_answered_as_by_the_model(model, job)
    assert set(answered) == {0, 1, 2, 3}


def test_a_bilstm_reads_a_text_longer_than_a_step_as_the_model_does(tmp_path):
    random_head(random_encoder(tmp_path, "bilstm"), "plain")
    model = open_model(tmp_path)
    queue = batcher.Batcher(reader := readers.reader_for(model))
    reader.step_tokens = 100
    queue.submit(job := job_of(model, [text_of(model, 3000), ("So good.",)]))
    with queue.running():
        assert_answered_as_by_the_model(model, job)
