"""A run's scores when its rows repeat, and its classes that have a name and no row."""

import json

import pytest
import torch
from support.encoder_zoo import pretrained
from support.runs import metrics, sample_rows, train, warnings_of, write_csv
from support.tickets import WORDS, tickets

import branchfit
from branchfit.fitting.summary import HeldOut, evidence
from branchfit.store.tensors import with_format, without_format
from branchfit.tasks.single_label import SingleLabel

DESCRIBED = {label: " ".join(words) for label, words in WORDS.items()} | {"delivery": "late " * 30}


@pytest.fixture
def run(tmp_path, tmp_path_factory):
    encoder = pretrained(tmp_path_factory, "masked")

    def fit(rows, *arguments, out="run"):
        data = write_csv(tmp_path / f"{out}.csv", rows)
        small = "trainer.max_steps=3", "head.att=[4]", "head.agg=[4]", "schedule=head_only", "baselines=[]"
        return train(
            tmp_path / out, "experiment=auto", f"pretrained={encoder}", f"data.train={data}", *small, *arguments
        )

    return fit


def forwarded(count=30):
    """Texts with labels that only memory can give, each three times."""
    texts = [text[:150] for text, _ in sample_rows()[:count]]
    return [
        (f"{prefix} {text} #{3 * row + copy}", "ab"[row // 2 % 2])
        for row, text in enumerate(texts)
        for copy, prefix in enumerate(("", "Re:", "Fwd:"))
    ]


def test_forwarded_texts_neither_flatter_the_score_nor_count_as_more_evidence(run):
    folder = run(forwarded(), "baselines=[tfidf,mean_pool]", "save.report=true")
    scores = metrics(folder)
    assert (scores["validation/rows"], scores["validation/distinct_rows"]) == (90, 30)
    assert scores["validation/accuracy_low"] < 0.5 < scores["validation/accuracy_high"]
    assert scores["validation/accuracy_high"] - scores["validation/accuracy_low"] > 0.3
    assert scores["tfidf/validation/p_value"] > 0.05
    assert scores["curve/class_rows"] == 14
    held_out = branchfit.load(folder)._head.summary.evidence
    assert held_out.rows == 30 and held_out.cut_offs[-1].kept <= 30
    assert "The 90 validation rows count as 30" in (folder / "report.html").read_text(encoding="utf-8")


def test_evaluate_counts_copies_once_as_the_run_does(run, tmp_path, branchfit_cli):
    test = write_csv(tmp_path / "test.csv", forwarded(40)[90:])
    folder = run(forwarded(), f"data.test={test}")
    scores = json.loads(branchfit_cli("evaluate", folder, test, "--precision=fp32")[1])
    assert (scores["test/rows"], scores["test/distinct_rows"]) == (30, 10)
    assert scores["test/accuracy_low"] == metrics(folder)["test/accuracy_low"]


def test_copies_in_an_update_s_validation_file_count_once(run, tmp_path, branchfit_cli):
    rows = forwarded(50)
    corrections = write_csv(tmp_path / "corrections.csv", rows[90:96])
    validation = write_csv(tmp_path / "validation.csv", rows[96:])
    updated = tmp_path / "updated"
    branchfit_cli("update", run(rows[:90]), corrections, "--validation", validation, "--out", updated)
    assert 0 < branchfit.load(updated)._head.summary.evidence.cut_offs[-1].kept <= 18


def test_a_run_from_before_near_repeats_does_not_score_what_its_checkpoint_learned(run, caplog):
    folder = run(forwarded())
    record = without_format(json.loads((folder / "run.json").read_bytes()), folder)
    del record["release"]
    (folder / "run.json").write_text(json.dumps(with_format(record)), encoding="utf-8")
    (folder / "metrics.json").unlink()
    assert metrics(run(forwarded()))["validation/distinct_rows"] == 30
    assert "begun with other folds" in caplog.text and "Resuming" not in caplog.text


def test_validation_rows_that_repeat_training_rows_promise_nothing(run, tmp_path):
    rows = forwarded(40)
    validation = write_csv(tmp_path / "validation.csv", rows[1::3])
    folder = run(rows[:90:3], f"data.validation={validation}")
    assert branchfit.load(folder)._head.summary.evidence.cut_offs[-1].kept <= 10


def test_a_stock_answer_that_is_a_class_s_only_text_is_scored_as_new_rows_will_be(run):
    folder = run([*tickets(60), *[("Nothing", "blank")] * 20])
    predicted = [json.loads(line) for line in (folder / "validation.jsonl").read_text(encoding="utf-8").splitlines()]
    assert [row["predicted"] for row in predicted if row["label"] == "blank"] == ["blank"] * 20


def test_copies_keep_their_share_of_the_predicted_classes():
    logits = torch.tensor([[9.0, -9.0]] * 90 + [[-9.0, 9.0]] * 30)
    held_out = HeldOut(logits, torch.zeros(120), logits.argmax(1)).counted_once([0] * 81 + list(range(1, 40)))
    assert evidence(SingleLabel().fitted(["a", "b"]), held_out.distances, held_out).predicted == (30, 10)


@pytest.mark.parametrize(
    "settings",
    [(), ("task=multi_label",), ("data.holdout=0",), ("schedule=adapter",)],
    ids=lambda given: "".join(given),
)
def test_a_class_with_no_row_is_predicted_from_its_name_and_leaves_the_others_alone(run, tmp_path, settings):
    rows = [row for row in tickets(90) if row[1] != "delivery"]
    (tmp_path / "classes.yaml").write_text(json.dumps(DESCRIBED), encoding="utf-8")
    test = write_csv(tmp_path / "test.csv", tickets(30, seed=2))
    folder = run(rows, f"data.classes={tmp_path / 'classes.yaml'}", f"data.test={test}", *settings)
    model = branchfit.load(folder)
    assert model.labels[-1] == "delivery"
    assert "delivery" in model.predict(["late " * 30])[0]
    others = model.predict([text for text, label in tickets(150, seed=1) if label != "delivery"])
    assert sum("delivery" in answer for answer in others) <= 6
    assert "predicted from its name alone, and validation cannot measure" in warnings_of(folder)
    assert "never saw" not in warnings_of(folder)
    assert metrics(folder)["classes/from_names"] == 1


def test_a_listed_class_keeps_the_comma_in_its_name(run, tmp_path):
    names = {"billing": "Money, fees", "delivery": "Late, lost", "quality": "Quality"}
    (tmp_path / "classes.yaml").write_text(json.dumps(list(names.values())), encoding="utf-8")
    rows = [(text, names[label] + ";Quality" * (row % 4 == 0)) for row, (text, label) in enumerate(tickets(30))]
    folder = run(rows, "task=multi_label", f"data.classes={tmp_path / 'classes.yaml'}")
    assert list(branchfit.load(folder).labels) == sorted(names.values())
    assert "is split into" not in warnings_of(folder)


def test_a_code_with_no_row_and_no_description_is_said_to_be_out_of_reach(run):
    folder = run(tickets(30), "data.classes=[billing,delivery,quality,X7]")
    assert "X7" not in branchfit.load(folder).labels
    assert "'X7', so it is never predicted: label some, or describe it" in warnings_of(folder)


def test_a_threshold_decides_between_its_two_classes_as_before_once_there_is_a_third():
    task = SingleLabel(threshold=0.2).fitted(["ham", "ham", "spam"])
    logits = torch.randn(200, 2, generator=torch.Generator().manual_seed(0))
    with_third = torch.cat([logits, torch.full((200, 1), -9.0)], 1)
    assert task.with_labels(["other"]).decide(with_third) == task.decide(logits)
    assert task.with_classes_of(["ham", "other"]).decide(with_third) == task.decide(logits)
