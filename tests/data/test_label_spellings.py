"""Labels that a reader cannot tell apart are one class, and options keep their own commas."""

import unicodedata

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.brought import learned, write_grid

from branchfit.data.inputs import DataSettings, Inputs
from branchfit.data.odd_classes import odd_classes
from branchfit.data.table import Table
from branchfit.tasks.multi_label import MultiLabel
from branchfit.tasks.single_label import SingleLabel

CLASSES = ["dépense fixe", "Don't know", "한국어", "Q1", "US", "us"]
DISGUISES = [
    lambda label: label,
    lambda label: unicodedata.normalize("NFD", label),
    lambda label: f" {label}\t",
    lambda label: f"{label}.",
    lambda label: f"{label}。 ",
    lambda label: label.replace(" ", "\u00a0"),
    lambda label: label.replace(" ", "  "),
    lambda label: f"\u200f{label}\u200b",
    lambda label: label.replace("'", "’").replace("Q1", "Ｑ１"),
]


def read(labels, task=None):
    return [row.cells[0] for row in Table.of(["text"] * len(labels), labels, task).rows]


@given(st.lists(st.tuples(st.sampled_from(CLASSES), st.sampled_from(DISGUISES))), st.booleans())
def test_a_disguised_label_is_its_class(rows, multi):
    given = [disguise(label) for label, disguise in rows] + CLASSES
    expected = [label for label, _ in rows] + CLASSES
    if multi:
        given = [[label, plain] for label, plain in zip(given, expected, strict=True)]
    assert read(given) == [[label] if multi else label for label in expected]


def test_a_label_with_one_spelling_keeps_it():
    labels = ["de\u0301pense", "Don’t know ", "x²", "x2", "etc.", "wait", "wait...", ".", "می\u200cرود", "میرود"]
    assert read(labels) == labels


def test_flags_are_read_before_their_spellings_are_joined():
    assert read([["1.", "0.", "1."], ["0", "1", "1"]], "multi_label") == [["0", "2"], ["1", "2"]]


def test_labels_in_python_take_the_spelling_of_the_named_classes():
    table = Table.of(["one", "two"], ["billing.", "de\u0301pense"])
    inputs = Inputs(DataSettings(classes=["billing", "dépense"]), ["train"], table)
    assert [row.cells[0] for row in inputs.table("train", table.task)[0]] == ["billing", "dépense"]
    assert Inputs(inputs.settings, ["train"], Table.of(["one"])).table("train", table.task)[0] == []


def test_named_classes_that_look_the_same_are_one_class_too():
    assert list(DataSettings(classes=["Other", "billing", "Other."]).classes) == ["Other", "billing"]


def test_a_stored_model_keeps_its_names():
    composed, decomposed = "dépense", "de\u0301pense"
    assert read([composed, "a"], SingleLabel(labels=(decomposed, "a "))) == [decomposed, "a "]
    assert read([composed, decomposed], SingleLabel(labels=(decomposed, composed))) == [composed, decomposed]
    assert read(["a", "b.", "b"], SingleLabel(labels=("a.", "b", "b."))) == ["a.", "b.", "b"]
    assert read([f"{composed};a"], MultiLabel(labels=(decomposed, "a"))) == [["a", decomposed]]
    assert read(["Money (bills, fees)"], MultiLabel(labels=("Money (bills", "fees)"))) == [["Money (bills", "fees)"]]


@pytest.mark.parametrize(
    ("cell", "labels"),
    [
        ("Money (a, b (c; d)), Other", ["Money (a, b (c; d))", "Other"]),
        ("[Money [a, b], Other]", ["Money [a, b]", "Other"]),
        ("1) a;2) b (open, c", ["1) a", "2) b (open", "c"]),
        (":(,:)", [":(", ":)"]),
    ],
)
def test_brackets_keep_an_option_whole(cell, labels):
    assert read([cell], "multi_label") == [labels]


def test_an_option_that_may_have_been_split_is_named(tmp_path):
    path = write_grid(tmp_path / "form.csv", [("text", "label"), ("one", "Yes, often;Other"), ("two", "Yes, rarely")])
    assert all(words in learned(path, multi=True)[1] for words in ("'Yes' and 'often'", "task.separators=';'"))
    assert learned(path, task=MultiLabel(separators=";")) == (
        [("one", ["Other", "Yes, often"]), ("two", ["Yes, rarely"])],
        "",
    )
    table = Table.of(["text"] * 4, ["Late, lost, Other", "Late, lost", "Late, lost", "Other"], "multi_label")
    [warning] = odd_classes(table.rows, table.task)
    assert "'Late' and 'lost'" in warning and "task.separators" in warning


@pytest.mark.parametrize(("mark", "tool"), [("NA", "R"), ("\\N", "databases"), ("#NULL!", "Excel"), ("nan", "pandas")])
def test_a_mark_for_a_missing_value_is_named(mark, tool):
    table = Table.of(["one", "two"], ["a", mark])
    [warning] = odd_classes(table.rows, table.task)
    assert f"missing value, as {tool} write" in warning
