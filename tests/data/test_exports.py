"""Labels as other tools save them. The files in exports/ were written for this project, after those tools' formats."""

import json
import shutil
import zipfile
from pathlib import Path

import pandas as pd
import pytest
from support.runs import metrics, train, warnings_of, write_csv
from support.tickets import ticket_file, tickets

import branchfit
from branchfit import BranchFitError
from branchfit.data.labelled import read_table
from branchfit.data.readers.sources import Files
from branchfit.data.table import Table
from branchfit.tasks.single_label import SingleLabel

EXPORTS = Path(__file__).with_name("exports")
THREE, MULTI = ["billing", "login", "shipping"], "task=multi_label"


@pytest.fixture
def trained(tmp_path, tiny_lm):
    def run(source, *arguments):
        quick = [f"pretrained={tiny_lm}", "trainer.max_steps=2", "baselines=[]", "data.folds=null", "overwrite=true"]
        return train(tmp_path / "run", f"data.train={EXPORTS / source}", *quick, *arguments)

    return run


def jsonl(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


@pytest.mark.parametrize(
    ("name", "arguments", "labels"),
    [
        ("multi_hot_with_empty_row.jsonl", [MULTI], ["0", "1", "2"]),
        ("labelstudio_choices.csv", [MULTI], THREE),
        ("labelstudio_full.json", [], THREE),
        ("spacy_cats.jsonl", ["data.label=cats"], THREE),
        ("spacy_cats.jsonl", ["data.label=cats", MULTI], THREE),
        ("classlabel_train.parquet", [], THREE),
        ("doccano_hash.csv", [MULTI, "task.separators='#'"], THREE),
        ("doccano_one_item_lists.jsonl", [], THREE),
        ("doccano_export.zip", [], THREE),
        ("hf_save_to_disk", [], THREE),
        ("fasttext.txt", [], THREE),
        ("flair_headerless.csv", ["data.columns=[label,text]"], THREE),
        ("split_folders", [], THREE),
    ],
)
def test_an_export_gives_its_classes_as_it_is_and_in_a_zip(trained, tmp_path, name, arguments, labels):
    sources = [EXPORTS / name]
    if not name.endswith(".zip"):
        sources.append(shutil.make_archive(tmp_path / "zipped", "zip", EXPORTS, name))
    assert [branchfit.load(trained(source, *arguments)).labels for source in sources] == [labels] * len(sources)


def test_each_files_own_class_names_count(trained):
    test = f"data.test={EXPORTS / 'classlabel_test_other_order.parquet'}"
    run = trained("classlabel_train.parquet", test, "data.holdout=0", "pretrained=bundled", "trainer.max_steps=80")
    rows, _ = read_table(Files(test.removeprefix("data.test=")), SingleLabel(), ["text"], ["label"], None)
    assert [row.cells[0] for row in rows] == ["billing", "shipping", "login"] * 4
    # By their numbers, two of the three classes would be swapped.
    assert metrics(run)["test/accuracy"] > 2 / 3


def test_rejected_rows_are_skipped_and_counted(trained):
    assert "rows with the answer 'reject' are skipped: 6" in warnings_of(trained("prodigy_reject.jsonl"))


def test_a_folder_of_splits_is_scored_on_its_test_folder_alone(trained):
    scores = metrics(trained("split_folders", "data.holdout=0"))
    counts = [len(list((EXPORTS / "split_folders" / split).rglob("*.txt"))) for split in ("train", "test")]
    assert [scores["train/rows"], scores["test/rows"]] == counts


@pytest.mark.parametrize(
    ("name", "arguments", "words"),
    [("doccano_hash.csv", [MULTI], "'#' in task.separators"), ("labels_1.0_and_1.csv", [], "are the same number")],
)
def test_classes_that_look_like_a_reading_mistake_are_named(trained, name, arguments, words):
    assert words in warnings_of(trained(name, *arguments))


def test_a_missing_header_is_named_with_its_fix(trained):
    with pytest.raises(BranchFitError, match=r"header .* is missing.*data\.columns"):
        trained("flair_headerless.csv")


def test_spacys_binary_format(trained, tmp_path):
    spacy = pytest.importorskip("spacy")
    documents = spacy.tokens.DocBin()
    for text, label in tickets(12):
        document = spacy.tokens.Doc(spacy.Vocab(), text.split())
        document.cats = {name: float(name == label) for name in ("billing", "delivery", "quality")}
        documents.add(document)
    documents.to_disk(tmp_path / "train.spacy")
    run = trained(tmp_path / "train.spacy", "data.label=cats")
    assert branchfit.load(run).labels == ["billing", "delivery", "quality"]


def test_label_studio_rows_that_were_skipped_or_are_disputed_do_not_count(trained, tmp_path):
    def annotation(label, **more):
        return {"result": [{"from_name": "label", "value": {"choices": [label]}}], **more}

    rows = [{"data": {"text": text}, "annotations": [annotation(label)]} for text, label in tickets(12)]
    rows[0]["annotations"] = [annotation("cancelled", was_cancelled=True)]
    rows[1]["annotations"].append(annotation("disputed"))
    run = trained(jsonl(tmp_path / "rows.jsonl", rows), "data.holdout=0")
    assert metrics(run)["train/rows"] == 10 and "whose annotations disagree are skipped: 1" in warnings_of(run)


@pytest.mark.parametrize("cell", ['{"choices": ["a", "b"', '{"a": 0.4, "b": 0.6}', '[[0, 4, "PERSON"]]'])
def test_a_structured_cell_that_holds_no_labels_is_refused(trained, tmp_path, cell):
    with pytest.raises(BranchFitError, match="line 14"):
        trained(write_csv(tmp_path / "rows.csv", [*tickets(12), ("text", cell)]), MULTI)


@pytest.mark.parametrize(
    ("name", "old", "new", "arguments", "message"),
    [
        ("prodigy_reject.jsonl", '"accept"', '"accepted"', [], "line 2 has the answer 'accepted'"),
        ("multi_hot_with_empty_row.jsonl", "[1, 0", '["n/a", 0', [MULTI], "but one is 'n/a'"),
    ],
)
def test_one_odd_cell_does_not_change_how_the_others_are_read(trained, tmp_path, name, old, new, arguments, message):
    (tmp_path / name).write_text((EXPORTS / name).read_text().replace(old, new, 1))
    with pytest.raises(BranchFitError, match=message):
        trained(tmp_path / name, *arguments)


def test_one_error_lists_every_missing_column(trained, tmp_path):
    with pytest.raises(BranchFitError, match="no column 'subject' or 'body' or 'queue'"):
        trained(ticket_file(tmp_path), "data.text=[subject,body]", "data.label=queue")


def test_a_folder_per_class_never_puts_the_label_into_the_text(trained):
    with pytest.raises(BranchFitError, match="is one text, with no column 'body'"):
        trained("split_folders/train", "data.text=[subject,body]")


@pytest.mark.parametrize("kind", ["csv", "jsonl"])
def test_a_column_that_one_of_several_files_lacks_is_refused(trained, tmp_path, kind):
    (tmp_path / "parts").mkdir()
    frame = pd.DataFrame(tickets(12), columns=["text", "label"])
    for name, own in (("a", frame), ("b", frame.rename(columns={"label": "tags"}))):
        path = tmp_path / "parts" / f"{name}.{kind}"
        own.to_csv(path, index=False) if kind == "csv" else own.to_json(path, orient="records", lines=True)
    with pytest.raises(BranchFitError, match=rf"b\.{kind}.* no column 'label'"):
        trained(tmp_path / "parts", MULTI)


def test_a_text_column_that_is_empty_in_every_row_is_refused(trained, tmp_path):
    with pytest.raises(BranchFitError, match="empty in every row"):
        trained(write_csv(tmp_path / "rows.csv", [("", label) for _, label in tickets(12)]))


@pytest.mark.parametrize("column", ["label", "user"])
def test_half_a_character_in_a_label_or_a_group_is_refused_by_line(trained, tmp_path, column):
    rows = [{"text": text, "label": label, "user": "ann"} for text, label in tickets(12)]
    rows[3][column] = "a\ud83d"
    with pytest.raises(BranchFitError, match=r"line 4.*half a character"):
        trained(jsonl(tmp_path / "rows.jsonl", rows), "data.group=user")


def test_a_damaged_zip_is_refused_by_name(trained, tmp_path):
    with zipfile.ZipFile(path := tmp_path / "rows.zip", "w") as archive:
        archive.write(ticket_file(tmp_path), "rows.csv")
    path.write_bytes(path.read_bytes().replace(b"billing", b"bilking", 1))
    with pytest.raises(BranchFitError, match=r"rows\.zip"):
        trained(path)


def test_a_regression_far_from_zero_is_as_good_as_one_near_it(trained, tmp_path):
    found = {}
    for origin in (0, 1_700_000_000):
        rows = [(text, origin + 50 * (label == "billing")) for text, label in tickets(36)]
        run = trained(write_csv(tmp_path / "rows.csv", rows), "task=regression", "trainer.max_steps=40")
        model = branchfit.load(run)
        found[origin] = [value - origin for value in model.predict([text for text, _ in rows])]
        explanation = model.explain(rows[0][0])
        total = explanation.bias["value"] + sum(token.contributions["value"] for token in explanation.tokens)
        assert total == pytest.approx(explanation.prediction["value"], abs=1e-3)
    assert max(found[0]) - min(found[0]) > 5 and found[1_700_000_000] == pytest.approx(found[0], abs=0.5)


@pytest.mark.parametrize("form", [list, lambda labels: labels.astype("string"), lambda labels: labels.to_numpy()])
def test_a_missing_label_in_a_data_frame_leaves_its_text_unlabelled(form):
    frame = pd.read_csv(EXPORTS / "one_missing_label.csv")
    rows = Table.of(frame.text, form(frame.label)).rows
    assert [row.number for row in rows] == frame.index[frame.label.notna()].tolist()
    assert len(rows) == len(frame) - 1
