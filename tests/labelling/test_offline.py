"""`suggest`, `audit`, and a run's own doubts."""

import csv
import json

import numpy as np
import pytest
from support.runs import train, write_csv
from support.tickets import WORDS, tickets

import branchfit

# With two telling words, since the bundled encoder makes little of these texts.
ROWS = [(f"{text} {WORDS[label][0]}", label) for text, label in tickets(90)]
WRONG = (6, 40, 71)
NOISY = [(text, list(WORDS)[(at + 1) % 3] if at in WRONG else label) for at, (text, label) in enumerate(ROWS)]


def test_suggest_gives_unlabelled_rows_by_their_numbers(tmp_path, branchfit_cli):
    partly = [(text, label if at % 3 else "") for at, (text, label) in enumerate(ROWS[:45])] + [(ROWS[1][0], "")]
    path = write_csv(tmp_path / "rows.csv", [("", ""), *partly])
    code, out, errors = branchfit_cli("suggest", path, "-n", 99, "--pretrained", "bundled")
    found = list(map(json.loads, out.splitlines()))
    assert code == 0 and "warning" not in errors
    assert sorted(found, key=lambda row: row["row"]) == [{"row": at, "text": ROWS[at][0]} for at in range(0, 45, 3)]
    texts, labels = zip(*((text, label or None) for text, label in partly), strict=True)
    assert branchfit.suggest(texts, labels, n=4, pretrained="bundled") == [row["row"] for row in found[:4]]


def test_suggest_needs_no_label_and_no_class():
    assert len(set(branchfit.suggest([text for text, _ in ROWS], None, 12, pretrained="bundled"))) == 12


def test_audit_puts_planted_mistakes_first(tmp_path, branchfit_cli):
    path = write_csv(tmp_path / "rows.csv", [*NOISY[:2], ("not labelled", ""), *NOISY[2:]])
    found = list(map(json.loads, branchfit_cli("audit", path, "-n", 8, "--pretrained", "bundled")[1].splitlines()))
    scores = [row.pop("score") for row in found]
    assert scores == sorted(scores, reverse=True) and 0.5 < scores[2] <= 1
    expected = [{"row": at + 1, "text": ROWS[at][0], "label": NOISY[at][1], "suggested": ROWS[at][1]} for at in WRONG]
    assert found[0] in expected and all(row in found for row in expected)
    branchfit_cli("audit", path, "--pretrained", "bundled", "--out", tmp_path / "doubts.csv")
    with (tmp_path / "doubts.csv").open() as file:
        assert next(csv.reader(file)) == ["text", "label", "row", "suggested", "score"]


@pytest.mark.parametrize("cell", [str, lambda label: [label, "ticket"]], ids=["single", "multi"])
def test_audit_in_python(cell):
    texts, labels = [*(text for text, _ in NOISY), "unlabelled"], [*(cell(label) for _, label in NOISY), None]
    scores = branchfit.audit(texts, labels, pretrained="bundled")
    assert set(WRONG) <= set(np.argsort(-scores)[:5]) and scores[-1] == 0


@pytest.mark.parametrize(
    ("command", "rows", "message"),
    [("suggest", ROWS, "every text has a label"), ("audit", ROWS[:4], "needs 10"), ("audit", [("a", "")], "no label")],
)
def test_too_little_to_do_is_one_line(tmp_path, branchfit_cli, command, rows, message):
    code, out, errors = branchfit_cli(command, write_csv(tmp_path / "rows.csv", rows), "--pretrained", "bundled")
    assert (code, out) == (1, "") and message in errors and errors.count("\n") == 1


def test_a_run_saves_its_out_of_fold_predictions_and_reports_its_doubts(tmp_path):
    path = write_csv(tmp_path / "rows.csv", [("not labelled", ""), *NOISY])
    run = train(
        tmp_path / "run", f"data.train={path}", "head=hybrid", "data.folds=3", "save.report=true", "baselines=[]"
    )
    rows = list(map(json.loads, (run / "validation.jsonl").read_text().splitlines()))
    assert [(row["row"], row["label"]) for row in rows] == [(at + 1, label) for at, (_, label) in enumerate(NOISY)]
    assert all(row["doubt"] == pytest.approx(1 - row["probabilities"][row["label"]], abs=1e-5) for row in rows)
    listed = (run / "report.html").read_text().partition('id="doubtful"')[2]
    assert all(f"<tr><td>{at + 1}</td>" in listed for at in WRONG)


def test_empty_texts_are_not_said_to_have_labels():
    with pytest.raises(branchfit.BranchFitError, match="is empty"):
        branchfit.suggest(["", " "], pretrained="bundled")


def test_labels_that_differ_only_in_case_are_named(tmp_path, branchfit_cli):
    path = write_csv(tmp_path / "rows.csv", [(ROWS[0][0], "Billing"), *ROWS[1:12]])
    code, _, errors = branchfit_cli("audit", path, "--pretrained", "bundled")
    assert code == 0 and "'Billing'" in errors and "differ only in case or spacing" in errors


def test_audit_says_which_classes_are_too_small_to_judge(caplog):
    branchfit.audit(*zip(*ROWS[:30], ("Please close my account.", "leaving"), strict=True), pretrained="bundled")
    assert "rows of 'leaving' will be doubted even if they are right" in caplog.text
