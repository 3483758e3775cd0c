"""In a multi-label file, a blank is an unlabelled row, and an empty list or a row of 0s says that no label applies."""

import json

import pytest
from support.runs import metrics, train, warnings_of, write_csv
from support.tickets import tickets

import branchfit
from branchfit import BranchFitError
from branchfit.data.labelled import read_table
from branchfit.data.readers.sources import Files
from branchfit.tasks.multi_label import MultiLabel


def read(path, label=("label",), blank="auto"):
    """Each kept row's labels by its text, and the warnings."""
    table, warnings = read_table(Files(str(path)), MultiLabel(blank=blank), ["text"], label, None)
    return {row.document[0]: row.cells[0] for row in table}, " ".join(warnings)


def flags(tmp_path, rows, blank="auto"):
    """Each row is its two cells, joined by a comma, and that is its text too."""
    path = write_csv(tmp_path / "flags.csv", [(row, *row.split(",")) for row in rows], ("text", "a", "b"))
    return read(path, ("a", "b"), blank)


def jsonl(tmp_path, rows):
    (path := tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


@pytest.mark.parametrize("blank", ["", "  ", "{}"])
@pytest.mark.parametrize("nothing", ["[]", "[ ]", "()", "set()", '{"a": 0}'])
def test_a_blank_cell_is_skipped_and_an_empty_list_is_kept(tmp_path, blank, nothing):
    path = write_csv(tmp_path / "rows.csv", [("both", "b;a"), ("blank", blank), ("nothing", nothing)])
    rows, warning = read(path)
    assert rows == {"both": ["a", "b"], "nothing": []}
    assert "skipped: 1" in warning and "line 3" in warning and "write []" in warning and "blank=no_label" in warning
    assert read(path, blank="no_label") == (rows | {"blank": []}, "")


@pytest.mark.parametrize("blank", [{"label": None}, {"label": float("nan")}, {"label": {"a": None}}, {}])
@pytest.mark.parametrize(("ticked", "nothing", "name"), [(["a"], [], "a"), ([0, 0, 1], [0, 0, 0], "2")])
def test_a_missing_value_in_json_is_a_blank(tmp_path, blank, ticked, nothing, name):
    rows = [{"text": "one", "label": ticked}, {"text": "blank", **blank}, {"text": "nothing", "label": nothing}]
    assert read(jsonl(tmp_path, rows))[0] == {"one": [name], "nothing": []}


def test_columns_that_write_their_zeros_leave_unlabelled_rows_blank(tmp_path):
    rows, warning = flags(tmp_path, ["1,0", "0,0", ",", "x,"])
    assert rows == {"1,0": ["a"], "0,0": [], "x,": ["a"]}
    assert "skipped: 1" in warning and "write 0" in warning


def test_ticks_alone_are_enough_if_every_row_has_one(tmp_path):
    assert flags(tmp_path, ["x,", ",x", "x,x"]) == ({"x,": ["a"], ",x": ["b"], "x,x": ["a", "b"]}, "")


@pytest.mark.parametrize(
    ("rows", "reason", "unlabelled", "no_label"),
    [
        (["x,", ","], "only ticks.*line 3", {"x,": ["a"]}, {"x,": ["a"], ",": []}),
        (["0,1", "0,", "1,"], "line 3 has 0 in one", {"0,1": ["b"]}, {"0,1": ["b"], "0,": [], "1,": ["a"]}),
    ],
)
def test_columns_that_could_mean_either_are_refused_until_the_user_says(tmp_path, rows, reason, unlabelled, no_label):
    with pytest.raises(BranchFitError, match=f"{reason}.*blank=no_label.*blank=unlabelled"):
        flags(tmp_path, rows)
    assert flags(tmp_path, rows, "unlabelled")[0] == unlabelled
    assert flags(tmp_path, rows, "no_label")[0] == no_label


def test_a_form_that_was_submitted_with_no_tick_says_that_no_label_applies(tmp_path):
    ticked = {"result": [{"from_name": "label", "value": {"choices": ["a"]}}]}
    tasks = {"one": [ticked], "nothing": [{"result": []}], "unseen": []}
    full = jsonl(tmp_path, [{"data": {"text": text}, "annotations": made} for text, made in tasks.items()])
    rows = [("one", "a", 1, 7), ("nothing", "", 1, 8), ("unseen", "", "", "")]
    table = write_csv(tmp_path / "export.csv", rows, ("text", "label", "annotator", "annotation_id"))
    assert read(full)[0] == read(table)[0] == {"one": ["a"], "nothing": []}


def test_every_command_reads_blanks_as_training_did_unless_told(tmp_path, tiny_lm, branchfit_cli):
    rows = [(text, "" if label == "quality" else label) for text, label in tickets(30)]
    data = write_csv(tmp_path / "rows.csv", rows)
    quick = [f"pretrained={tiny_lm}", "task=multi_label", f"data.train={data}", f"data.test={data}", "baselines=[]"]
    skipping = train(tmp_path / "skipping", *quick, "data.folds=null", "task.threshold=0.999")
    keeping = train(tmp_path / "keeping", *quick, "data.folds=null", "task.blank=no_label")
    assert (metrics(skipping)["test/rows"], metrics(keeping)["test/rows"]) == (20, 30)
    assert "skipped: 10" in warnings_of(skipping) and "skipped" not in warnings_of(keeping)

    def rows_scored(*arguments):
        return json.loads(branchfit_cli("evaluate", *arguments)[1])["test/rows"]

    assert (rows_scored(skipping, data), rows_scored(skipping, data, "--blank", "no_label")) == (20, 30)
    assert (rows_scored(keeping, data), rows_scored(keeping, data, "--blank", "unlabelled")) == (30, 20)

    assert branchfit.load(skipping).predict([rows[0][0]]) == [[]]
    for form in ([], ["--excel", "semicolon"], ["--to", "tsv"]):
        branchfit_cli("predict", skipping, data, "--out", tmp_path / "scored.csv", *form)
        predicted, warning = read(tmp_path / "scored.csv", ["predicted_labels"])
        assert (predicted, warning) == ({text: [] for text, _ in rows}, "")


def test_a_fasttext_line_with_no_label_is_a_blank(tmp_path):
    path = tmp_path / "rows.txt"
    path.write_text("__label__a __label__b both\n__label__a one\nbare\n")
    assert read(path)[0] == {"both": ["a", "b"], "one": ["a"]}
    assert read(path, blank="no_label")[0]["bare"] == []
