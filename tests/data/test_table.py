"""Labels mean the same in memory and in a file, whichever library holds them."""

import json
import subprocess
import sys
from decimal import Decimal
from enum import Enum

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from scipy import sparse

from branchfit.data.labelled import read_table
from branchfit.data.readers.sources import Files
from branchfit.data.table import Table, reading_task
from branchfit.errors import BranchFitError
from branchfit.tasks.multi_label import MultiLabel
from branchfit.tasks.single_label import SingleLabel

TEXTS = ["first", "second", "third"]
FRAMES = {"pandas": pd.DataFrame, "polars": pl.DataFrame, "lazy": pl.LazyFrame, "pyarrow": pa.table}
SERIES = {
    "list": list,
    "iterator": iter,
    "objects": lambda items: np.fromiter(items, object),
    "pandas": lambda items: pd.Series(items, index=[7, 5, 6]),
    "nullable": lambda items: pd.Series(items).convert_dtypes(),
    "polars": pl.Series,
    "arrow": pa.array,
    "chunked": lambda items: pa.chunked_array([items]),
    "scalars": lambda items: list(pa.array(items)),
}
FLAGS = [[1, 0, 1], [0, 0, 0], [0, 1, 0]]
# The labels, the task if one is named, and what they mean.
MEANINGS = [
    ([1, 2, None], None, ["1", "2", None]),
    ([True, None, False], None, ["true", None, "false"]),
    (["a", "", " "], None, ["a", None, None]),
    (["1.0", " a", "nan"], None, ["1.0", " a", "nan"]),
    ([["a"], [], None], "single_label", ["a", None, None]),
    ([["b", "a", "b"], [], None], None, [["a", "b"], [], None]),
    ([[2, 10], [2], None], None, [["10", "2"], ["2"], None]),
    (["b, a", "[]", ""], "multi_label", [["a", "b"], [], None]),
    ([["b, a"], ["c"], []], None, [["b, a"], ["c"], []]),
    (FLAGS, None, [["0", "2"], [], ["1"]]),
    ([[0, 1], [0], [1]], None, [["0", "1"], ["0"], ["1"]]),
    ([1.5, None, -2.0], "regression", ["1.5", None, "-2.0"]),
]


def meanings(labels, task=None):
    cells = {row.number: row.cells[0] for row in Table.of(TEXTS, labels, task).rows}
    return [cells.get(number) for number in range(len(TEXTS))]


@pytest.mark.parametrize("series", SERIES)
@pytest.mark.parametrize(("labels", "task", "expected"), MEANINGS)
def test_every_container_gives_the_same_labels(series, labels, task, expected):
    assert meanings(SERIES[series](labels), task) == expected


@pytest.mark.parametrize(("labels", "task", "expected"), MEANINGS)
def test_a_file_gives_them_too(tmp_path, labels, task, expected):
    path = tmp_path / "rows.jsonl"
    path.write_text(
        "\n".join(json.dumps({"text": text, "label": label}) for text, label in zip(TEXTS, labels, strict=True))
    )
    rows, _ = read_table(Files(str(path)), Table.of(TEXTS, labels, task).task, ["text"], ["label"], None)
    assert {row.number: row.cells[0] for row in rows} == {
        n: cell for n, cell in enumerate(expected) if cell is not None
    }


@pytest.mark.parametrize("one", [1, 1.0, "1", np.int8(1), np.float32(1), Decimal("1.00")])
@pytest.mark.parametrize("missing", [None, np.nan, pd.NA, pd.NaT, Decimal("NaN")])
def test_a_whole_number_is_one_class_and_any_null_is_no_label(one, missing):
    assert meanings([one, missing, "b"]) == ["1", None, "b"]


@pytest.mark.parametrize("matrix", [np.array, sparse.csr_matrix, pd.DataFrame, lambda rows: np.array(rows, bool)])
def test_a_matrix_names_its_classes_by_position(matrix):
    assert meanings(matrix(FLAGS)) == [["0", "2"], [], ["1"]]


@pytest.mark.parametrize("frame", FRAMES.values(), ids=FRAMES)
def test_any_data_frame_holds_fields_or_labels(frame):
    flags = frame({"late": [1, None, 0], "rude": [1, None, 0]})
    table = Table.of(frame({"subject": ["a", "b", "c"], "body": TEXTS}), flags)
    assert (table.fields, table.kind, table.documents[1]) == (("subject", "body"), "multi_label", ("b", "second"))
    assert [(row.document, row.cells, row.place) for row in table.rows] == [
        (("a", "first"), (["late", "rude"],), "text 0"),
        (("c", "third"), ([],), "text 2"),
    ]
    column = Table.of(frame({"body": TEXTS}), frame({"topic": ["x", None, "y"]}))
    assert (column.fields, column.kind, len(column.rows)) == (("text",), "single_label", 2)


@pytest.mark.parametrize("series", [name for name in SERIES if name != "scalars"])
def test_any_series_holds_texts(series):
    assert Table.of(SERIES[series](TEXTS)).documents == [(text,) for text in TEXTS]


def test_a_number_or_a_truth_value_means_the_class_that_a_csv_file_spelled():
    assert meanings([1, 2.0, 3], SingleLabel(labels=("1.0", "2.0"))) == ["1.0", "2.0", "3"]
    assert meanings([True, False, "true"], SingleLabel(labels=("FALSE", "True"))) == ["True", "FALSE", "true"]
    assert meanings([1, "1.0", 1.1], SingleLabel(labels=("1", "1.0", "1.10"))) == ["1", "1.0", "1.1"]


def test_a_matrix_may_have_one_class():
    assert meanings(np.array([[1], [0], [np.nan]]), "multi_label") == [["0"], [], None]
    assert meanings(pl.DataFrame({"late": [True, False, None]}), "multi_label") == [["late"], [], None]


def test_a_list_that_is_too_short_for_a_models_flags_names_classes():
    task = MultiLabel(labels=("0", "1", "2"))
    assert meanings([[1, 0], None, None], task) == [["0", "1"], None, None]
    assert meanings([[1, 0, 0], None, None], task) == [["0"], None, None]


def test_a_member_of_an_enum_of_strings_is_its_value():
    topic = Enum("Topic", {"LATE": "late"}, type=str)
    assert meanings([topic.LATE, "late", None]) == ["late", "late", None]


def test_settings_say_how_labels_are_written():
    task = reading_task("multi_label", {"task.separators": "/", "task.blank": "no_label"})
    assert meanings(["a/b,c", None, "a"], task) == [["a", "b,c"], [], ["a"]]


@pytest.mark.parametrize(
    ("texts", "labels", "task", "message"),
    [
        (TEXTS, ["a", ["b", "c"], "a"], "single_label", r"^text 1: .* is a list"),
        (TEXTS, [1, 2, "many"], "regression", "^text 2: the label 'many'"),
        (TEXTS, np.array([[0, 1], [2, 0], [1, 0]]), None, "^text 1: .* holds '2'"),
        (TEXTS, np.array(FLAGS), "single_label", "several columns"),
        (TEXTS, np.array(FLAGS), MultiLabel(labels=("a", "b", "c")), "do not name the classes"),
        (TEXTS, FLAGS, MultiLabel(labels=("a", "b", "c")), "do not name the classes"),
        (TEXTS, [0.1, 0.2, 0.3], None, "continuous"),
        (TEXTS, "abc", None, "one item for each text"),
        (TEXTS, ["a"], None, "3 texts and 1 labels"),
        (TEXTS, ["a", "b", "c"], "ranking", "'ranking' is unknown"),
        (["", " "], ["a", "b"], None, "every text is empty"),
        (pl.Series(["a", None]), ["a", "b"], None, "^text 1 is 'None'"),
        (pl.DataFrame({"text": TEXTS, "label": TEXTS}), None, None, "column 'label'"),
        (pd.DataFrame([["a", "b"]], columns=["x", "x"]), None, None, "two columns of one name"),
        (pa.table([["a"], ["b"]], names=["x", "x"]), None, None, "two columns of one name"),
    ],
)
def test_a_mistake_names_the_text_and_no_file(texts, labels, task, message):
    with pytest.raises(BranchFitError, match=message) as raised:
        Table.of(texts, labels, task)
    assert "file" not in str(raised.value)


def test_predicting_on_a_list_imports_no_library_of_data_frames(tiny_classifier):
    program = f"""
import sys, branchfit
model = branchfit.load({str(tiny_classifier)!r})
model.predict(["Dull."]), model.explain("Dull.")
print(sorted({{"narwhals", "pandas", "polars"}} & sys.modules.keys()))
"""
    assert subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stdout == "[]\n"
