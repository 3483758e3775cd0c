"""Review, novelty, drift and `update`: what a head's summary is for."""

import json
import shutil

import numpy as np
import pytest
import torch
from support.runs import ROOT, train, write_csv
from support.topics import KNOWN, accuracy, rows, texts, trained

import branchfit
from branchfit.fitting.summary import HeldOut, evidence
from branchfit.inference.review import lowest_safe
from branchfit.nn.readout import Outputs
from branchfit.nn.summary import Clusters, PackedClusters
from branchfit.reports.plots import Line, Plot
from branchfit.store.tensors import read_tensors
from branchfit.tasks.single_label import SingleLabel

OFF_TOPIC = [f"{n}: def f(x): return x ** {n} # 0x{n * 7919:x}" for n in range(20)]


@pytest.fixture(scope="module", params=["branching", "hybrid"])
def run(request, tmp_path_factory):
    return trained(tmp_path_factory.mktemp("topics"), rows(300, 0), f"head={request.param}")


@pytest.fixture
def update(tmp_path, branchfit_cli):
    def updated(model, own, *arguments, out="new"):
        file = write_csv(tmp_path / f"{out}.csv", own)
        code, said, errors = branchfit_cli("update", model, file, "--out", tmp_path / out, *arguments)
        assert code == 0, errors
        return branchfit.load(tmp_path / out), said, errors

    return updated


def test_the_promise_holds_for_a_model_that_is_overconfident():
    task, generator, short, kept = SingleLabel(labels=("a", "b")), torch.Generator().manual_seed(0), 0, []
    for _ in range(100):
        # A row is right with the chance 0.6 + 0.4u, so those over a cut-off u are 0.8 + 0.2u right.
        ease, luck = torch.rand(2, 600, generator=generator)
        logits = torch.stack([2 + ease, torch.zeros(600)], 1)
        held_out = HeldOut(logits, torch.zeros(600), (luck > 0.6 + 0.4 * ease).long())
        if cut_off := lowest_safe(evidence(task, held_out.distances, held_out).cut_offs, 0.9):
            lowest = float(torch.tensor(cut_off.confidence).logit()) - 2
            short += 0.8 + 0.2 * lowest < 0.9
            kept.append(1 - lowest)
    assert short <= 10 and len(kept) > 60 and np.mean(kept) > 0.2


def test_the_classes_shares_do_not_turn_on_close_decisions():
    task, distances = SingleLabel(labels=("a", "b")), torch.ones(100)
    for lean in (-0.01, 0.01):
        held_out = HeldOut(torch.tensor([[lean, 0.0]] * 100), distances, torch.arange(100) % 2)
        assert evidence(task, distances, held_out).predicted == (50, 50)


@pytest.mark.parametrize(("width", "classes"), [(7, 2), (64, 9)])
def test_clusters_come_back_from_their_packing(width, classes):
    generator = torch.Generator().manual_seed(0)
    means, logits = 5 + torch.randn(3, width, generator=generator), 8 * torch.eye(classes)[[1, 0, 1]] - 1
    back = PackedClusters.of(
        Clusters(torch.tensor([4.0, 9, 2]), Outputs(logits, means), torch.ones(width), torch.ones(()))
    ).unpacked(classes)
    assert back.rows.tolist() == [4, 9, 2] and torch.allclose(back.outputs.logits, logits)
    assert (back.outputs.means - means).abs().max() < 0.3


def test_off_topic_texts_are_novel_and_reviewed(run, tmp_path, branchfit_cli):
    model, usual = branchfit.load(run), texts(rows(100, 1))
    assert model.novelty(OFF_TOPIC).min() > 1 and (model.novelty(usual) > 1).mean() < 0.2
    review = model.needs_review(usual + OFF_TOPIC, min_accuracy=0.8)
    assert review[100:].all() and review[:100].mean() < 0.3
    file = write_csv(tmp_path / "texts.csv", [(text, "") for text in usual + OFF_TOPIC])
    lines = list(map(json.loads, branchfit_cli("predict", run, file, "--min-accuracy", 0.8)[1].splitlines()))
    assert [line["review"] for line in lines] == review.tolist()
    assert [line["novelty"] for line in lines] == pytest.approx(model.novelty(usual + OFF_TOPIC), abs=0.02)
    header = branchfit_cli("predict", run, file, "--min-accuracy", 0.8, "--to", "csv")[1].splitlines()[0]
    assert header.endswith(',"review","novelty","unread"')
    assert model.embed(usual[:3]).shape[0] == 3 and model.novelty([]).shape == model.needs_review([], 0.8).shape == (0,)


def test_too_few_rows_promise_nothing(run, tmp_path, branchfit_cli):
    with pytest.warns(UserWarning, match=r"too few to promise 99\.9%, which takes 3,688"):
        assert branchfit.load(run).needs_review(texts(rows(9, 1)), 0.999).all()
    code, out, errors = branchfit_cli("predict", run, write_csv(tmp_path / "a.csv", rows(3, 1)), "--min-accuracy", 95)
    assert code and not out and "such as 0.95" in errors


def test_drift(run, tmp_path, branchfit_cli):
    def drift(own):
        code, out, errors = branchfit_cli("drift", run, write_csv(tmp_path / "new.csv", own), "-n", 5)
        assert code == 0
        return json.loads(out), errors

    assert not drift(rows(99, 1))[0]["drift"]
    found, said = drift(rows(80, 1) + [(text, "") for text in OFF_TOPIC])
    assert found["novel"]["drift"] and "differs from the training data" in said
    assert len(found["furthest"]) == 5 and all(OFF_TOPIC[own["row"] - 80] == own["text"] for own in found["furthest"])
    found, said = drift(rows(60, 1, ["war"]))
    assert found["classes"]["drift"] and "'war' most" in said


def test_corrections_are_learned_and_the_rest_is_kept(run, update):
    odd = [("the song about a zebra", "war"), ("the pizza for a Viking", "music"), ("the army of Ruritania", "food")]
    before = (run / "model/heads/label.safetensors").read_bytes()
    new, said, _ = update(run, odd)
    assert new.labels == list(KNOWN) and accuracy(new, odd) == 1 > accuracy(branchfit.load(run), odd)
    assert accuracy(new, rows(90, 1)) >= accuracy(branchfit.load(run), rows(90, 1)) - 0.03
    assert "cross-validated" in said and (run / "model/heads/label.safetensors").read_bytes() == before
    explanation = new.explain(odd[0][0])
    for label, logit in explanation.logits.items():
        parts = sum(token.contributions[label] for token in explanation.tokens)
        assert parts + explanation.bias[label] == pytest.approx(logit, abs=1e-4)


def test_a_new_class_survives_a_second_update(run, update, tmp_path):
    fresh = rows(120, 2, [*KNOWN, "family"])
    new, said, _ = update(run, rows(10, 1, ["family"]))
    assert new.labels == [*KNOWN, "family"] and "rows: 'family' (10)" in said and accuracy(new, fresh) > 0.9
    with pytest.warns(UserWarning, match="10 corrections since"):
        new.needs_review(["the soup"], 0.8)
    validation = write_csv(tmp_path / "validation.csv", fresh)
    newer, _, _ = update(tmp_path / "new", rows(6, 3, ["war"]), "--validation", validation, out="newer")
    assert accuracy(newer, rows(30, 4, ["family"])) > 0.85
    assert newer.needs_review(texts(rows(30, 4, ["family"])), 0.8).mean() < 0.5


def test_a_class_can_be_given_another_meaning_and_that_is_said(run, update, tmp_path):
    test = write_csv(tmp_path / "test.csv", rows(60, 2))
    new, _, errors = update(run, [(text, "war") for text in texts(rows(20, 1, ["food"]))], "--test", test)
    assert new.predict(texts(rows(30, 3, ["food"]))).count("war") > 24 and accuracy(new, rows(30, 3, ["music"])) > 0.9
    assert "worse than the old on test" in errors and "typical of 'food' now get 'war'" in errors


def test_a_few_validation_rows_leave_novelty_as_it_was_and_are_called_too_few(run, update, tmp_path):
    few, usual = write_csv(tmp_path / "few.csv", rows(3, 5)), texts(rows(30, 1))
    new, _, errors = update(run, rows(1, 6), "--validation", few)
    assert new.novelty(usual) == pytest.approx(branchfit.load(run).novelty(usual), abs=0.1)
    assert "too few to promise 90%" in errors and "Learning 1 correction\n" in errors


def test_a_text_s_later_label_counts_and_a_slip_of_the_keys_is_noticed(run, update, tmp_path, branchfit_cli):
    text = "the song about a zebra"
    new, said, errors = update(run, [(text, "music"), (text, "music"), (text, "war"), ("the tank", "wra")])
    assert new.predict([text]) == ["war"] and "later row are left out: 2" in errors
    assert "'wra' (1)" in said and "'wra' has under 5 rows" in errors
    assert "shares were not compared" in branchfit_cli("drift", tmp_path / "new", tmp_path / "new.csv")[2]


def test_the_report_gives_the_share_that_each_accuracy_keeps(tmp_path):
    run = trained(tmp_path, rows(150, 0), "head=concat", "save.report=true")
    evidence = branchfit.load(run)._head.summary.evidence
    share, page = lowest_safe(evidence.cut_offs, 0.8).kept / evidence.rows, (run / "report.html").read_text("utf-8")
    assert f">0.8</th><td>{share:.0%}</td>" in page and ">0.99</th><td>0%</td><td>100%</td>" in page
    line = Line("", [0.5, 1], [1, 0.93])
    assert [Plot("", "", "", [line], marks=marks, rates=True).floor for marks in ("line", "steps")] == [0.9, 0]


def test_no_ngrams_keeps_no_word(update, tmp_path):
    run = trained(tmp_path, rows(60, 0), "head=concat")
    new, _, errors = update(run, [("the song about a zebra", "War")], "--no-ngrams")
    assert not len(read_tensors(tmp_path / "new/heads/label.safetensors")[0]["terms.keys"])
    assert new.labels[-1] == "War" and "if you meant 'war'" in errors


def test_other_tasks_are_updated(update, tmp_path, branchfit_cli):
    (tmp_path / "tags").mkdir()
    run = trained(tmp_path / "tags", rows(90, 0), "task=multi_label", "head=hybrid")
    new, _, _ = update(run, rows(10, 1, ["family"]), out="new_tags")
    assert ["family" in own for own in new.predict(texts(rows(8, 2, ["family", "war"])))] == [True, False] * 4
    value = {"food": 1000, "music": 2000, "war": 3000, "family": -2000}
    run = trained(tmp_path, [(text, value[own]) for text, own in rows(90, 0)], "task=regression", "head=hybrid")
    new, _, _ = update(run, [(text, value[own]) for text, own in rows(20, 1, ["family"])])
    family, war = np.reshape(new.predict(texts(rows(20, 2, ["family", "war"]))), (-1, 2)).mean(0)
    assert family < 0 and war > 2300
    one_value = write_csv(tmp_path / "one_value.csv", [(text, 1000) for text in texts(rows(9, 3, ["food"]))])
    moved = [(text, 3000) for text in texts(rows(20, 4, ["food"]))]
    assert "worse than the old on test" in update(run, moved, "--test", one_value, out="moved")[2]
    assert "no accuracy" in branchfit_cli("predict", run, tmp_path / "new.csv", "--min-accuracy", 0.9)[2]


def test_a_released_head_says_what_to_do_and_can_be_updated(update, tmp_path, branchfit_cli):
    released = next((ROOT / "tests/released/format-1").rglob("heads")).parent
    model = branchfit.load(released)
    name, file = model.heads[0], write_csv(tmp_path / "a.csv", rows(3, 0))
    for command in (["predict", released, file, "--min-accuracy", 0.9], ["drift", released, file]):
        code, out, errors = branchfit_cli(*command, "--head", name, "--text", "text")
        assert code and not out and "train it again" in errors
    _, _, errors = update(released, rows(10, 1, ["family"]), "--head", name, "--text", "text", "--label", "label")
    new = branchfit.load(tmp_path / "new", head=name)
    assert new.labels == [*branchfit.load(released, head=name).labels, "family"] and "no summary" in errors
    assert branchfit.load(tmp_path / "new").heads == model.heads


def test_update_refuses_a_folder_in_use(run, tmp_path, branchfit_cli):
    code, _, errors = branchfit_cli("update", run, write_csv(tmp_path / "a.csv", rows(3, 0)), "--out", run / "model")
    assert code and "choose a new folder" in errors


def test_a_head_that_would_lose_classes_is_warned_of(run, tmp_path, branchfit_cli):
    file = write_csv(tmp_path / "few.csv", rows(17, 1, ["food", "war"]))
    shutil.copytree(run, tmp_path / "old")
    quick = [f"data.train={file}", "trainer.max_steps=2", "baselines=[]", "save.report=false"]
    _, out, errors = branchfit_cli("train", f"pretrained={run}", "save.encoder=false", f"out={tmp_path}/head", *quick)
    assert "has the class 'music'" in errors and "Next: branchfit update" in out and "cp " not in out
    assert "`branchfit update`" in branchfit_cli("train", f"out={tmp_path}/old", "overwrite=true", *quick)[2]


def test_several_heads_answer_together(tmp_path, branchfit_cli):
    own = [(text, label, "a" if "soup" in text else "b", label == "war") for text, label in rows(60, 0)]
    file = write_csv(tmp_path / "rows.csv", own, ("text", "topic", "soup", "war"))
    run = train(
        tmp_path / "run", "pretrained=bundled", f"data.train={file}", "data.label=[topic,soup,war]", "baselines=[]"
    )
    asked = texts(rows(9, 1))
    found = branchfit.load(run, head=["war", "topic"]).predict_heads(asked)
    assert found == {name: branchfit.load(run, head=name).predict(asked) for name in ("war", "topic")}
    assert branchfit_cli("--version")[:2] == (0, f"branchfit {branchfit.__version__}\n")


def test_the_estimator_has_its_scores_and_baselines():
    own = rows(30, 0)
    model = branchfit.BranchFitClassifier(
        "bundled", "branching", baselines=["tfidf"], settings={"trainer.max_steps": 2}
    )
    scores = model.fit(texts(own), [label for _, label in own]).scores_
    assert scores["validation/rows"] == 30 and scores["tfidf/validation/accuracy"] > 0.8
