import json

import numpy as np
import pytest
import torch
from support.runs import TEST, TRAIN, metrics, sample_rows, train, write_csv

import branchfit
from branchfit.evaluation.intervals import wilson, with_intervals
from branchfit.tasks.multi_label import MultiLabel
from branchfit.tasks.regression import Regression
from branchfit.tasks.single_label import SingleLabel

WORDS = ("good", "never", "film")
TEXTS = [f"{n} " + " ".join(word for at, word in enumerate(WORDS) if n >> at & 1) for n in range(240)]
LEARNS = ["trainer.max_steps=80", "schedule.drop_mult=0", "layers.index=1"]


def drawn(rows, shift=0.0):
    """True logits of two classes, and labels drawn from them."""
    torch.manual_seed(0)
    logits = torch.stack([torch.zeros(rows), 2 * torch.randn(rows) + shift], 1)
    return logits, logits.softmax(1).multinomial(1)[:, 0]


def test_the_positive_label_is_the_rarer_and_balanced_weights_even_the_classes():
    cells = ["spam"] + ["ok"] * 3
    task = SingleLabel(class_weights="balanced").fitted(cells)
    assert task.positive_label == "spam"
    logits = torch.zeros(2, requires_grad=True)
    task.loss(logits.expand(4, 2), task.targets(cells)).backward()
    assert logits.grad.tolist() == pytest.approx([0, 0], abs=1e-7)


def test_class_weights_move_decisions_and_leave_probabilities_true():
    task = SingleLabel(class_weights={"b": 3}).fitted(["a", "b"])
    trained = torch.tensor([[0, 0.1]])
    scale, shift = task.calibration(trained[:0], torch.zeros(0, dtype=torch.long))
    assert task.probabilities(trained * scale + shift)[0, 1] == pytest.approx(0.269, abs=1e-3)
    assert task.decide(trained * scale + shift) == ["b"]


def test_a_label_that_training_never_saw_counts_as_wrong():
    task = SingleLabel().fitted(["a", "b"])
    scores = task.metrics(torch.tensor([[1.0, 0], [0, 1], [0, 1]]), task.targets(["a", "b", "c"]))
    assert (scores["accuracy"], scores["macro_f1"]) == pytest.approx((2 / 3, (1 + 2 / 3 + 0) / 3))


def test_calibration_finds_the_temperature_and_stays_modest_on_few_rows():
    task, (logits, targets) = SingleLabel().fitted(["a", "b"]), drawn(5000)
    assert task.calibration(3 * logits, targets)[0].item() == pytest.approx(1 / 3, rel=0.1)
    assert (
        task.metrics(3 * logits, targets)["calibration_error"]
        > 0.1
        > 4 * task.metrics(logits, targets)["calibration_error"]
    )
    assert 1 < task.calibration(logits[:5], logits[:5].argmax(1))[0] < 1.5


def test_a_threshold_is_tuned_only_for_a_rare_class():
    logits, targets = drawn(4000, shift=-4)
    task = SingleLabel().fitted([str(target) for target in targets.tolist()])
    tuned = task.tuned(logits[:2000], targets[:2000])
    assert 0.2 < tuned.threshold < 0.45
    assert (
        tuned.metrics(logits[2000:], targets[2000:])["macro_f1"]
        > task.metrics(logits[2000:], targets[2000:])["macro_f1"]
    )
    assert SingleLabel().fitted(["0", "1"]).tuned(logits, targets).threshold is None


def test_intervals_have_the_width_that_theory_gives():
    assert wilson(0.9, 100) == pytest.approx((0.8256, 0.9448), abs=1e-4)
    task, (logits, targets) = SingleLabel().fitted(["a", "b"]), drawn(400)
    scores = with_intervals(task, logits, targets)
    for end in ("low", "high"):
        assert scores[f"macro_f1_{end}"] == pytest.approx(scores[f"accuracy_{end}"], abs=0.012)
    assert with_intervals(task, logits[:10], logits[:10].argmax(1))["macro_f1_low"] < 0.75


@pytest.mark.parametrize(
    "cell", [["b c", "ż"], "ż, b c", "b c;ż;", "ż|b c", "['b c', 'ż']", "['b c' 'ż']", '["b c", "\\u017c"]', "[b c, ż]"]
)
def test_every_spelling_of_a_label_list_is_read(cell):
    assert MultiLabel().column([MultiLabel().cell({"label": cell})]) == [["b c", "ż"]]


def test_flag_columns_and_empty_lists():
    assert MultiLabel().cell({"a": "TRUE", "b": "0", "c": "", "d": "1"}) == ["a", "d"]
    assert [MultiLabel().cell({"label": cell}) for cell in ("", "[]", "[3 12]")] == [None, [], ["3", "12"]]
    with pytest.raises(branchfit.BranchFitError, match="'b' holds '2'"):
        MultiLabel().cell({"a": "1", "b": "2"})


def test_a_number_is_read_unless_it_is_ambiguous():
    assert [Regression().cell({"y": cell}) for cell in (" 3,5", "-1e2", "0,125", "")] == [
        "3.5",
        "-100.0",
        "0.125",
        None,
    ]
    for cell in ("1,234", "nan", "1 200", "12%", "1e99"):
        with pytest.raises(branchfit.BranchFitError, match="write"):
            Regression().cell({"y": cell})


def assert_explained_exactly(model, text):
    explanation = model.explain(text)
    for label, logit in explanation.logits.items():
        total = explanation.bias[label] + sum(token.contributions[label] for token in explanation.tokens)
        assert total == pytest.approx(logit, rel=1e-5, abs=1e-4)
    return explanation


def test_multi_label_learns_alike_from_a_cell_and_from_columns(tmp_path, tiny_lm, branchfit_cli):
    rows = [(text, ";".join(text.split()[1:]) or "[]", *(int(word in text) for word in WORDS)) for text in TEXTS]
    data = write_csv(tmp_path / "tags.csv", rows, ("text", "label", *WORDS))
    shared = [f"pretrained={tiny_lm}", "task=multi_label", f"data.train={data}", *LEARNS]
    cell, columns = (
        train(tmp_path / "cell", *shared),
        train(tmp_path / "columns", *shared, "data.label=[good,never,film]"),
    )
    assert metrics(cell) == metrics(columns)
    assert min(metrics(cell)["validation/micro_f1"], metrics(cell)["tfidf/validation/micro_f1"]) > 0.9
    assert branchfit.load(columns).predict(["7 good film"]) == [["film", "good"]]
    assert_explained_exactly(branchfit.load(columns), "7 good film")
    assert json.loads(branchfit_cli("evaluate", columns, data)[1])["test/micro_f1"] > 0.9


def test_regression_on_two_fields_predicts_and_explains_in_the_labels_unit(tmp_path, tiny_lm, branchfit_cli):
    rows = [(*text.partition(" ")[::2], 5000 + 1000 * ("good" in text)) for text in TEXTS]
    data = write_csv(tmp_path / "prices.csv", rows, ("id", "body", "label"))
    arguments = [f"pretrained={tiny_lm}", "task=regression", f"data.train={data}", "data.text=[id,body]", *LEARNS]
    run = train(tmp_path / "run", *arguments)
    assert min(metrics(run)["validation/r2"], metrics(run)["tfidf/validation/r2"]) > 0.8
    text, model = {"id": "7", "body": "good film"}, branchfit.load(run, precision="fp32")
    assert model.predict([text]) == pytest.approx([6000], abs=300)
    assert assert_explained_exactly(model, text).logits["value"] == pytest.approx(model.predict([text])[0])
    assert list(json.loads(branchfit_cli("predict", run, data)[1].splitlines()[0])) == ["value"]


def test_few_rows_are_cross_validated_without_a_leak(tmp_path, tiny_lm):
    labels = np.random.default_rng(0).permutation(["a", "b"] * 20)
    data = write_csv(tmp_path / "noise.csv", zip((text for text, _ in sample_rows(TRAIN)), labels, strict=False))
    scores = metrics(
        train(tmp_path / "run", f"pretrained={tiny_lm}", f"data.train={data}", f"data.test={data}", *LEARNS)
    )
    assert (scores["train/rows"], scores["validation/rows"], scores["validation/folds"]) == (40, 40, 5)
    assert (
        scores["test/accuracy"] > 0.9 and max(scores["validation/accuracy"], scores["tfidf/validation/accuracy"]) < 0.75
    )


def test_the_test_rows_change_nothing_in_the_saved_head(tmp_path, tiny_lm):
    rare = write_csv(tmp_path / "rare.csv", [(text, n % 5 == 0) for n, (text, _) in enumerate(sample_rows(TRAIN))])
    test = write_csv(tmp_path / "test.csv", [(text, label == "pos") for text, label in sample_rows(TEST)])
    alone = train(tmp_path / "alone", f"pretrained={tiny_lm}", f"data.train={rare}")
    tested = train(tmp_path / "tested", f"pretrained={tiny_lm}", f"data.train={rare}", f"data.test={test}")
    assert len({(run / "model/heads/label.safetensors").read_bytes() for run in (alone, tested)}) == 1
