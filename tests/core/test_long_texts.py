"""A head that reads excerpts of long texts gives the same answers through every interface."""

import random
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
from support.deployed import open_model, served
from support.encoder_zoo import pretrained
from support.exported import assert_adds_up, assert_answers_alike
from support.runs import metrics, train, write_csv
from support.tickets import WORDS, tickets

import branchfit
from branchfit import console, runtime
from branchfit.core.context import Context
from branchfit.core.self_training.teacher import Teacher
from branchfit.core.store import MemoryStore
from branchfit.distributed.ranks import Ranks
from branchfit.fitting import excerpts
from branchfit.inference.export.file import export_onnx
from branchfit.inference.sharing import shared_head
from branchfit.settings.auto import fit_settings
from branchfit.store.head import save_head

TOKENS = 64
FILLER = ["the", "a", "film", "was", "and", "it"]
SMALL = {"trainer.max_steps": 3, "head.att": [4], "head.agg": [4], "baselines": []}


def buried(count, seed):
    """Each ticket lies somewhere in 300 other words, and past the opening."""
    draw = random.Random(seed)
    rows = []
    for text, label in tickets(count, seed):
        words = draw.choices(FILLER, k=300)
        words.insert(draw.randrange(60, 300), text)
        rows.append((" ".join(words), label))
    return rows


NEW_TEXTS, NEW_LABELS = zip(*buried(18, seed=1), strict=True)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("long")
    files = [f"data.train={write_csv(folder / 'a.csv', buried(90, 0))}"]
    files.append(f"data.test={write_csv(folder / 'b.csv', buried(18, 1))}")
    small = [f"{key}={value}" for key, value in SMALL.items()]
    encoder = f"pretrained={pretrained(tmp_path_factory, 'headless')}"
    return train(folder / "run", "experiment=auto", encoder, *files, *small, f"data.tokens={TOKENS}")


def test_the_deciding_words_are_read_wherever_they_stand(run):
    model = branchfit.load(run)
    accuracy = np.mean(np.array(model.predict(NEW_TEXTS)) == NEW_LABELS)
    assert accuracy > 0.8 and accuracy == pytest.approx(metrics(run)["test/accuracy"])
    explanation = model.explain(NEW_TEXTS[0])
    assert len(explanation.tokens) == TOKENS and explanation.unread_tokens > 200
    assert set(WORDS[NEW_LABELS[0]]) & {word.text for word in explanation.words}
    assert_adds_up(explanation)
    assert sum(len(sentence.text.split()) for sentence in explanation.sentences) <= TOKENS
    assert f"read {TOKENS} of this text" in explanation.to_html()
    assert model.explain("It was late").unread_tokens == 0


def test_the_service_gives_each_head_its_own_tokens(run, tmp_path):
    shutil.copytree(run / "model", tmp_path, dirs_exist_ok=True)
    model = open_model(tmp_path)
    whole = shared_head(model.load_heads()["label"], {}, whole=False).head
    assert whole.description.excerpts is None
    save_head(tmp_path / "heads/whole.safetensors", whole)
    texts = [*NEW_TEXTS[:3], "It was late"]
    expected = model.logits([(text,) for text in texts], model.load_heads())
    with served(tmp_path) as client:
        request = {"texts": texts, "heads": ["label", "whole"]}
        predicted = [row["heads"] for row in client.post("/predict", json=request).json()["predictions"]]
        explained = [row["heads"] for row in client.post("/explain", json=request).json()["explanations"]]
    for name, logits in expected.items():
        found = [list(row[name]["probabilities"].values()) for row in predicted]
        np.testing.assert_allclose(found, logits.softmax(1), atol=1e-4)
    assert [explained[0][name]["unread_tokens"] > 0 for name in ("label", "whole")] == [True, False]


def test_a_shared_head_keeps_nothing_that_was_measured_on_excerpts_which_it_has_lost(run):
    head = open_model(run).load_heads()["label"]
    shared = shared_head(head, {"validation/accuracy": 0.9}, whole=False)
    assert head.summary and shared.head.summary is None and shared.lost_summary and not shared.scores


def test_a_short_column_is_read_after_a_long_one(tmp_path_factory):
    encoder = pretrained(tmp_path_factory, "headless")
    texts, labels = zip(*buried(30, 0), strict=True)
    documents = [{"body": text, "title": "the film was a film"} for text in texts]
    settings = SMALL | {"data.tokens": TOKENS}
    explanation = branchfit.fit(documents, labels, pretrained=encoder, settings=settings).explain(documents[0])
    assert explanation.unread_tokens
    assert [word.text for word in explanation.words if word.field == "title"] == documents[0]["title"].split()


def test_a_correction_is_learned_from_the_excerpt(run):
    model = branchfit.load(run)
    [old] = model.predict(NEW_TEXTS[:1])
    new = next(label for label in WORDS if label != old)
    assert model.update(NEW_TEXTS[:1], [new]).predict(NEW_TEXTS[:1]) == [new]


@pytest.mark.slow
def test_an_export_reads_the_same_excerpts(run, tmp_path):
    export_onnx(open_model(run), None, tmp_path / "model.onnx")
    assert_answers_alike(runtime.load(tmp_path / "model.onnx"), branchfit.load(run, precision="fp32"), NEW_TEXTS)


@pytest.mark.parametrize(("tokens", "is_cut"), [("auto", True), ("all", False)])
def test_fit_cuts_long_texts_by_itself(tmp_path_factory, monkeypatch, tokens, is_cut):
    monkeypatch.setattr(excerpts, "USUAL_TOKENS", TOKENS)
    monkeypatch.setattr(excerpts, "TOKENS_IN_ALL", 0)
    encoder = pretrained(tmp_path_factory, "headless")
    texts, labels = zip(*buried(12, 0), strict=True)
    model = branchfit.fit(texts, labels, pretrained=encoder, effort="quick", settings=SMALL | {"data.tokens": tokens})
    assert (model.explain(texts[0]).unread_tokens > 0) == is_cut


def test_a_teacher_reads_its_excerpts(run):
    model = open_model(run)
    heads = model.load_heads()
    teacher = Teacher(str(run))
    teacher.choose_head(SimpleNamespace(name="label", task=heads["label"].description.task), 1)
    documents = [(text,) for text in NEW_TEXTS]
    context = Context(fit_settings({}), Ranks(), model.compute)
    taught = teacher.logits(documents, context, MemoryStore(console.progress))
    np.testing.assert_allclose(taught, model.logits(documents, heads)["label"], atol=1e-3)


def test_a_bound_that_is_set_holds_with_no_labels_too(tmp_path_factory):
    encoder = pretrained(tmp_path_factory, "headless")
    model = branchfit.fit(NEW_TEXTS, classes=list(WORDS), pretrained=encoder, settings={"data.tokens": TOKENS})
    assert len(model.explain(NEW_TEXTS[0]).tokens) == TOKENS
    model.save(folder := tmp_path_factory.mktemp("bounded") / "model")
    [head] = open_model(folder).load_heads().values()
    assert shared_head(head, {}, whole=False).head.description.excerpts.tokens == TOKENS
