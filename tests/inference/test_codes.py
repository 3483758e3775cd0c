"""Several labels a text: their own thresholds, those that stand alone, a promised precision, and `--top`."""

import csv
import io
import json

import numpy as np
import pytest
import torch
from support.deployed import served
from support.runs import train, write_csv
from support.topics import TOPICS

import branchfit
import branchfit_runtime
from branchfit.errors import BranchFitError
from branchfit.fitting.summary import HeldOut, evidence
from branchfit.inference.page.overlay import Overlay
from branchfit.inference.review import lowest_precise, marked_unread
from branchfit.settings.auto import fit_settings
from branchfit.tasks.multi_label import MultiLabel, labels_that_stand_alone

NOTHING = "no comment"
MIXED = ["nothing none pizza", "nothing guitar none soup", "none army tank nothing", "sister nothing"]


def coded(count, seed):
    """Some texts lack their codes' words, and some have a word of another code, so that not every label is sure."""
    random = np.random.default_rng(seed)
    rows = []
    for number in range(count):
        codes = random.choice(list(TOPICS), random.integers(1, 3), False, [0.45, 0.35, 0.15, 0.05]).tolist()
        words = [random.choice(TOPICS[code].split()) for code in codes for _ in range(2) if random.random() > 0.3]
        if number % 2:
            words.append(random.choice(TOPICS[random.choice(list(TOPICS))].split()))
        if number % 6 == 0:
            codes = [NOTHING]
            words = random.choice(["nothing", "none", "no", "never"], 3).tolist()
        rows.append((" ".join([*words, str(random.integers(1000))]), ";".join(codes)))
    return rows


@pytest.fixture(scope="module")
def run(tmp_path_factory, tiny_lm):
    folder = tmp_path_factory.mktemp("codes")
    file = write_csv(folder / "rows.csv", coded(400, seed=0))
    settings = ["task=multi_label", "head=hybrid", "baselines=[]", "trainer.max_steps=5", "data.holdout=0.5"]
    return train(folder / "run", f"data.train={file}", f"pretrained={tiny_lm}", *settings)


@pytest.fixture(scope="module")
def fresh(tmp_path_factory):
    rows = coded(200, seed=1) + [(text, NOTHING) for text in MIXED]
    return write_csv(tmp_path_factory.mktemp("fresh") / "fresh.csv", rows), [text for text, _ in rows], rows


def simulated(rows, seed):
    """Calibrated logits of 3 common labels and 20 rare ones."""
    random = torch.Generator().manual_seed(seed)
    shares = torch.tensor([0.3] * 3 + [0.01] * 20)
    separation = torch.tensor([3.0] * 3 + [2.0] * 20)
    truth = torch.rand(rows, len(shares), generator=random) < shares
    signal = torch.randn(truth.shape, generator=random) + separation * truth
    return shares.logit() + separation * (signal - separation / 2), truth


def test_rare_labels_get_lower_thresholds_which_raise_macro_f1_and_keep_micro_f1():
    task = MultiLabel(labels=tuple(map(str, range(23)))).tuned(*simulated(400, seed=0))
    shared = task.model_copy(update={"thresholds": {}})
    own_scores, shared_scores = (rule.metrics(*simulated(20_000, seed=1)) for rule in (task, shared))
    thresholds = list(task.thresholds.values())
    assert max(thresholds[3:]) < min(thresholds[:3])
    assert own_scores["macro_f1"] > shared_scores["macro_f1"] + 0.05
    assert own_scores["micro_f1"] > shared_scores["micro_f1"] - 0.015


def test_a_threshold_that_is_set_is_kept_and_a_new_label_gets_the_common_one():
    task = MultiLabel(thresholds="{0:0.9}", labels=tuple(map(str, range(23)))).tuned(*simulated(400, seed=0))
    thresholds = task.with_labels(["new"]).threshold_logits.sigmoid()
    assert thresholds[[0, -1]].tolist() == pytest.approx([0.9, task.threshold])
    with pytest.raises(BranchFitError, match=r"task\.thresholds names 'c'"):
        MultiLabel(thresholds={"c": 0.5}).fitted([["a"], ["b"]])


def test_the_rules_can_be_set_on_the_command_line_and_in_python():
    def task(*settings, **values):
        return fit_settings({"task": "multi_label", "data.train": "rows.csv", **values}, settings).task

    typed = task("task.thresholds={no comment:0.9,é:0.2}", "task.alone=[no comment,é]")
    assert typed.thresholds == {NOTHING: 0.9, "é": 0.2} and typed.alone == (NOTHING, "é")
    assert typed == task(**{"task.thresholds": {NOTHING: 0.9, "é": 0.2}, "task.alone": [NOTHING, "é"]})
    assert [task(f"task.alone={value}").alone for value in ("[]", "null", "none", "auto")] == [
        (),
        (),
        ("none",),
        "auto",
    ]
    assert not fit_settings({"data.train": "rows.csv"}, ["task.taxonomy=false"]).task.taxonomy


def test_a_known_label_is_read_whole_though_it_holds_a_separator():
    task = MultiLabel(labels=("Food", "Food, drink", "Staff"))
    cells = {
        "Staff; Food, drink": ["Staff", "Food, drink"],
        "Food, drink,Food": ["Food, drink", "Food"],
        "Food, drinks": ["Food", "drinks"],
        "Fast Food, drink": ["Fast Food", "drink"],
    }
    assert {cell: task.cell({"label": cell}) for cell in cells} == cells


def test_a_label_stands_alone_only_on_evidence():
    usual = [["a", "b"], ["a"], ["b"]] * 20
    assert labels_that_stand_alone(usual + [["none"]] * 15) == ("none",)
    assert labels_that_stand_alone(usual + [["none"]] * 25 + [["a", "none"]]) == ("none",)
    assert labels_that_stand_alone(usual + [["none"]] * 25 + [["a", "none"]] * 3) == ()
    assert labels_that_stand_alone(usual + [["rare"]] * 4) == ()
    assert labels_that_stand_alone([["a"], ["b"]] * 50) == ()
    assert MultiLabel(alone=()).fitted(usual + [["none"]] * 15).alone == ()


def test_of_a_label_that_stands_alone_and_the_others_the_likeliest_wins():
    task = MultiLabel(labels=("a", "b", "none", "other"), alone=("none", "other"))
    logits = torch.tensor([[2.0, 1, 3, 1], [3, 1, 2, -1], [-1, -1, 1, 2], [-2, -2, -1, -2]])
    assert task.decide(logits) == [["none"], ["a", "b"], ["other"], []]
    assert task.with_classes_of([["a", "none"]]).decide(logits[:1]) == [["a", "b", "none"]]


def test_the_precision_holds_in_about_nine_draws_of_ten():
    task = MultiLabel(labels=tuple(map(str, range(23))), threshold=0.2)
    logits, truth = simulated(20_000, seed=1000)
    precisions = []
    for seed in range(100):
        held_logits, held_truth = simulated(300, seed)
        measured = evidence(task, torch.ones(300), HeldOut(held_logits, torch.ones(300), held_truth))
        given = logits.sigmoid() >= lowest_precise(measured.label_cut_offs, 0.9).confidence
        precisions.append(float(truth[given].float().mean()))
    assert truth[task.chosen(logits)].float().mean() < 0.85
    assert np.mean(np.array(precisions) >= 0.9) >= 0.87 and min(precisions) > 0.87 and np.median(precisions) < 0.94


def test_the_command_python_and_the_service_give_the_same_labels(run, fresh, branchfit_cli):
    file, texts, rows = fresh
    model = branchfit.load(run, precision="fp32")
    plain = model.predict(texts)
    assert [NOTHING] in plain and all(labels == [NOTHING] for labels in plain if NOTHING in labels)

    code, out, _ = branchfit_cli("predict", run, file, "--precision=fp32", "--min-precision=0.85", "--top=2")
    lines = [json.loads(line) for line in out.splitlines()]
    with served(run) as client:
        answers = client.post("/predict", json={"texts": texts, "min_precision": 0.85, "top": 2}).json()["predictions"]
        both = client.post("/predict", json={"texts": texts, "min_precision": 0.9, "min_accuracy": 0.9})
    sure = model.predict(texts, min_precision=0.85)
    assert code == 0 and [line["labels"] for line in lines] == [answer["labels"] for answer in answers] == sure
    assert [sorted(line["labels"] + line["unsure_labels"]) for line in lines] == plain != sure
    right, right_of_all = (
        [label in codes.split(";") for labels, (_, codes) in zip(given, rows, strict=True) for label in labels]
        for given in (sure, plain)
    )
    # These rows are a sample too, so they may be two standard errors under the promise.
    assert len(right) > 50 and np.mean(right) >= 0.85 - 2 * (0.85 * 0.15 / len(right)) ** 0.5
    assert np.mean(right) > np.mean(right_of_all)
    assert both.status_code == 422 and "ask for one" in both.text

    highest = np.sort(model.predict_proba(texts))[:, :-3:-1]
    for predictions in (lines, answers):
        assert np.allclose([list(line["probabilities"].values()) for line in predictions], highest, atol=1e-4)


def test_top_gives_csv_columns_by_rank(run, fresh, branchfit_cli):
    _, out, _ = branchfit_cli("predict", run, fresh[0], "--top=1", "--to=csv", "--precision=fp32")
    table = list(csv.DictReader(io.StringIO(out)))
    model = branchfit.load(run, precision="fp32")
    assert list(table[0])[2:] == ["predicted_labels", "top_1_label", "top_1_probability", "unread"]
    assert [row["top_1_label"] for row in table] == [model.labels[at] for at in model.predict_proba(fresh[1]).argmax(1)]


def test_a_precision_that_cannot_be_promised_gives_no_label_and_says_why(run, fresh, tiny_classifier):
    model = branchfit.load(run)
    with pytest.warns(UserWarning, match="labels given to held-out rows are too few to promise 99.9%"):
        assert not any(model.predict(fresh[1], min_precision=0.999))
    with pytest.warns(UserWarning, match="has learned 1 correction"):
        assert not any(model.update(["pizza"], [["food"]]).predict(fresh[1], min_precision=0.7))
    with pytest.raises(BranchFitError, match="--min-accuracy"):
        branchfit.load(tiny_classifier).predict(["a"], min_precision=0.9)
    unread = marked_unread({"labels": ["a"], "unsure_labels": ["b"]})
    assert unread == {"labels": [], "unsure_labels": ["a", "b"], "unread": True}


def test_an_explanation_states_the_rules_of_its_labels(run):
    explanation = branchfit.load(run).explain("nothing none never")
    rule = Overlay(explanation).rule
    assert f"{explanation.thresholds[NOTHING]:.1%} for “{NOTHING}”" in rule
    assert rule.endswith(f"“{NOTHING}” is never given with another label.")


@pytest.mark.slow
def test_an_export_decides_alike(run, fresh, branchfit_cli, tmp_path):
    assert branchfit_cli("export", run, tmp_path / "codes.onnx")[0] == 0
    exported = branchfit_runtime.load(tmp_path / "codes.onnx")
    model = branchfit.load(run, precision="fp32")
    assert exported.predict(fresh[1]) == model.predict(fresh[1])
    assert exported.explain(MIXED[0]).thresholds == model.explain(MIXED[0]).thresholds != {}
