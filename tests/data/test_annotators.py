"""In every tool's export, agreement is a label, a disagreement is skipped and counted, and drafts do not count."""

import json

import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.brought import CLASSES, json_lines, learned, predicted, write_grid, write_json, write_zip

from branchfit.tasks.multi_label import MultiLabel
from branchfit.tasks.single_label import SingleLabel

# For each text, what each of three annotators did: nothing, or an answer and whether it was submitted.
ANSWERS = st.lists(st.sampled_from(CLASSES[:2]), min_size=1, max_size=2, unique=True)
WORK = st.lists(st.tuples(*[st.none() | st.tuples(ANSWERS, st.sampled_from([True, True, False]))] * 3), max_size=6)


def submitted(answers):
    return [(user, answer[0]) for user, answer in enumerate(answers) if answer and answer[1]]


def label_studio_json(folder, work):
    def annotation(user, labels, is_submitted):
        result = [
            {"from_name": "label", "value": {"choices": labels}},
            {"from_name": "note", "value": {"text": [user]}},
        ]
        return {"result": result, "was_cancelled": not is_submitted}

    tasks = [
        {"data": {"text": text}, "annotations": [annotation(user, *made) for user, made in enumerate(answers) if made]}
        for text, answers in work.items()
    ]
    return write_json(folder / "full.json", tasks), "label"


def label_studio_rows(work):
    rows = []
    for number, (text, answers) in enumerate(work.items()):
        made = [
            {"label": {"choices": labels} if labels[1:] else labels[0], "annotator": user, "annotation_id": user}
            for user, labels in submitted(answers)
        ]
        unseen = {"annotator": None, "annotation_id": None}
        rows += [{"id": number, "text": text, "note": str(cells), **cells} for cells in made or [unseen]]
    return rows


def label_studio_min(folder, work):
    return write_json(folder / "min.json", label_studio_rows(work)), "label"


def label_studio_csv(folder, work):
    columns = ("annotation_id", "annotator", "id", "label", "note", "text")
    rows = [[row.get(column) for column in columns] for row in label_studio_rows(work)]
    cells = [[json.dumps(cell) if isinstance(cell, dict) else cell for cell in row] for row in rows]
    return write_grid(folder / "studio.csv", [[column.title() for column in columns], *cells]), "label"


def doccano(folder, work):
    def rows(user):
        for number, (text, answers) in enumerate(work.items()):
            yield {"id": number, "text": text, "label": dict(submitted(answers)).get(user, [])}

    return write_zip(folder / "doccano.zip", {f"{user}.jsonl": json_lines(rows(user)) for user in range(3)}), "label"


def prodigy(folder, work):
    rows = [
        {
            "text": text,
            "_input_hash": number,
            "label": "old",
            "accept": made[0],
            "answer": ("ignore", "accept")[made[1]],
        }
        for user in range(3)
        for number, (text, answers) in enumerate(work.items())
        for made in [answers[user] or ([], False)]
    ]
    return write_json(folder / "prodigy.jsonl", rows), "label"


def argilla_flat(folder, work):
    rows = [
        {
            "text": text,
            "label.responses": [made[0] for made in answers if made] or None,
            "label.responses.status": [("draft", "submitted")[made[1]] for made in answers if made] or None,
        }
        for text, answers in work.items()
    ]
    pd.DataFrame(rows).to_parquet(folder / "argilla.parquet")
    return folder / "argilla.parquet", "label.responses"


def argilla_json(folder, work):
    def responses(answers):
        made = [{"value": labels, "user_id": user} for user, labels in submitted(answers)]
        return {"label": made} if made else {}

    rows = [{"text": text, "responses": responses(answers)} for text, answers in work.items()]
    return write_json(folder / "argilla.json", rows), "responses.label"


@pytest.mark.parametrize(
    "tool", [label_studio_json, label_studio_min, label_studio_csv, doccano, prodigy, argilla_flat, argilla_json]
)
@settings(max_examples=30)
@given(work=WORK, multi=st.booleans())
def test_every_tool_follows_the_one_rule(tmp_path_factory, tool, work, multi):
    work = [*work, [(["login"], True), None, None]]
    work = {
        f"text {number}": [made and (made[0] if multi else made[0][:1], made[1]) for made in answers]
        for number, answers in enumerate(work)
    }
    opinions = {text: {frozenset(labels) for _, labels in submitted(answers)} for text, answers in work.items()}
    agreed = [(text, sorted(*labels)) for text, labels in opinions.items() if len(labels) == 1]
    disputed = sum(len(labels) > 1 for labels in opinions.values())
    path, column = tool(tmp_path_factory.getbasetemp(), work)
    rows, warnings = learned(path, label=column, multi=multi)
    assert rows == [(text, labels if multi else labels[0]) for text, labels in agreed]
    assert f"disagree are skipped: {disputed}," in warnings if disputed else "disagree" not in warnings
    assert predicted(path) == list(work)


def test_label_studios_ground_truth_settles_a_disagreement(tmp_path):
    made = [{"result": [{"from_name": "label", "value": {"choices": [label]}}]} for label in "ab"]
    made[1]["ground_truth"] = True
    assert learned(write_json(tmp_path / "a.json", [{"data": {"text": "x"}, "annotations": made}]))[0] == [("x", "b")]


def test_doccanos_members_may_have_confirmed_different_texts(tmp_path):
    header = "id,text,label,Comments\n"
    files = {"ann.csv": f"{header}1,one,a,\n2,two,a,\n", "bob.csv": f"{header}2,two,b,\n3,three,b,\n"}
    assert learned(write_zip(tmp_path / "a.zip", files))[0] == [("one", "a"), ("three", "b")]


def test_other_files_that_share_ids_or_texts_keep_their_rows(tmp_path):
    files = {"1.csv": "id,text,label\n1,one,a\n2,same,a\n", "2.csv": "id,text,label\n1,other,b\n2,same,b\n"}
    assert predicted(write_zip(tmp_path / "a.zip", files)) == ["one", "same", "other", "same"]


def test_a_pending_record_of_argilla_may_hold_a_draft(tmp_path):
    responses = {"label": [{"value": "a", "user_id": "u"}]}
    rows = [{"text": status, "status": status, "responses": responses} for status in ("pending", "completed")]
    for column in ("responses.label", "responses.label.value"):
        rows_read, warnings = learned(write_json(tmp_path / "a.json", rows), label=column)
        assert rows_read == [("completed", "a")] and "pending" in warnings


def binary(tmp_path, *verdicts):
    """Each is a text, a label and an answer."""
    rows = [dict(zip(("text", "label", "answer"), verdict.split(), strict=True)) for verdict in verdicts]
    return write_json(tmp_path / "binary.jsonl", [row | {"_input_hash": len(row["text"])} for row in rows])


def test_prodigys_reject_of_its_only_label_is_a_negative_example(tmp_path):
    verdicts = [
        "a spam accept",
        "b spam reject",
        "b spam\u200b reject",
        "c spam ignore",
        "d spam accept",
        "d spam reject",
    ]
    path = binary(tmp_path, *verdicts)
    rows, warnings = learned(path)
    assert rows == [("a", "spam"), ("b", "not spam")]
    assert "'ignore' are skipped: 1" in warnings and "disagree are skipped: 1" in warnings
    assert learned(path, multi=True)[0] == [("a", ["spam"]), ("b", [])]
    assert learned(path, task=SingleLabel(labels=("not spam", "spam")))[0] == rows
    assert learned(path, task=SingleLabel(labels=("ham", "news", "spam")))[0] == rows[:1]
    assert learned(path, task=MultiLabel(labels=("news", "spam")))[0] == [("a", ["spam"])]
    assert [label for _, label in learned(path, label="answer")[0]] == [verdict.split()[2] for verdict in verdicts]


def test_prodigys_label_has_its_commonest_spelling(tmp_path):
    judged = [("one", "spam.", "accept"), ("two", "spam", "accept"), ("three", "spam", "reject")]
    rows = [{"text": text, "label": label, "answer": answer} for text, label, answer in judged]
    assert [label for _, label in learned(write_json(tmp_path / "rows.jsonl", rows))[0]] == ["spam", "spam", "not spam"]


def test_prodigys_questions_about_several_labels_are_joined(tmp_path):
    verdicts = ["a x accept", "b x accept", "c x reject", "d x reject", "a y accept", "b y reject", "c y reject"]
    path = binary(tmp_path, *verdicts)
    assert learned(path, multi=True)[0] == [("a", ["x", "y"]), ("b", ["x"]), ("c", [])]
    assert learned(path)[0] == [("b", "x")]
