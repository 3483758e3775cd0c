"""A dotted name reaches into records, and a chat is a text and a label."""

import json

import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.brought import TABLES, learned, predicted, write, write_grid, write_json

from branchfit import BranchFitError

ROWS = [("one", "a"), ("two", "b")]
FLAT = [{"text": text, "label": label} for text, label in ROWS]
STEPS = st.lists(st.sampled_from(["fields", "a.b", "My Field", 0, -1]), max_size=3)


def nested(value, steps):
    for step in reversed(steps):
        value = [value] if isinstance(step, int) else {step: value, "other": "not this"}
    return value


@given(TABLES, STEPS, STEPS, st.sampled_from(["jsonl", "json", "envelope", "parquet", "csv"]))
def test_a_dotted_name_reaches_any_depth(tmp_path_factory, rows, to_text, to_label, kind):
    records = [{"in": nested(text, to_text), "out": nested(label, to_label)} for text, label in rows]
    path = tmp_path_factory.getbasetemp() / f"nested.{kind.replace('envelope', 'json')}"
    if kind == "parquet":
        pd.DataFrame(records).to_parquet(path)
    elif kind == "csv":
        cells = [[cell if isinstance(cell, str) else json.dumps(cell) for cell in row.values()] for row in records]
        write_grid(path, [("in", "out"), *cells])
    else:
        write_json(path, {"count": len(rows), "tickets": records} if kind == "envelope" else records)
    assert learned(path, ".".join(map(str, ["in", *to_text])), ".".join(map(str, ["out", *to_label])))[0] == rows


def test_a_name_gathers_a_field_from_each_item_of_a_list(tmp_path):
    rows = [{"notes": [{"body": "one"}, {"body": "two"}], "tags": [{"name": "b"}, {"name": "a, c"}]}]
    rows += [{"notes": [{"body": "three"}], "tags": []}]
    path = write_json(tmp_path / "rows.jsonl", rows)
    assert learned(path, "notes.body", "tags.name", multi=True)[0] == [("one\n\ntwo", ["a, c", "b"]), ("three", [])]


@pytest.mark.parametrize("kind", ["parquet", "jsonl"])
def test_a_null_has_no_label(tmp_path, kind):
    rows = [{"text": "one", "meta": None}, {"text": "two", "meta": {"label": "a"}}]
    path = tmp_path / f"rows.{kind}"
    pd.DataFrame(rows).to_parquet(path) if kind == "parquet" else write_json(path, rows)
    assert learned(path, label="meta.label")[0] == [("two", "a")]


@pytest.mark.parametrize(("column", "words"), [("body", "only 'fields.text'"), ("fields", "as in 'fields.text'")])
def test_a_mistake_shows_the_dotted_name(tmp_path, column, words):
    with pytest.raises(BranchFitError, match=words):
        predicted(write_json(tmp_path / "rows.jsonl", [{"fields": {"text": "one"}}]), column)


@pytest.mark.parametrize("orient", ["columns", "table", "records", "index", "split"])
def test_the_json_of_a_data_frame(tmp_path, orient):
    assert learned(write(tmp_path / "rows.json", pd.DataFrame(FLAT).to_json(orient=orient)))[0] == ROWS


@pytest.mark.parametrize("indent", [None, 0, 2])
@pytest.mark.parametrize("prefix", ["", "hits.hits."])
def test_rows_deep_in_an_envelope_stay_apart(tmp_path, indent, prefix):
    # Typed by hand, an object's first member often stands on its first line.
    content = json.dumps({"took": 3, "hits": {"hits": FLAT}}, indent=indent).replace("{\n", "{", 1)
    assert learned(write(tmp_path / "rows.json", content), f"{prefix}text", f"{prefix}label")[0] == ROWS


def test_a_list_of_bare_texts_in_an_envelope(tmp_path):
    assert predicted(write_json(tmp_path / "rows.json", {"data": {"texts": ["a", "b"]}}), "data.texts") == ["a", "b"]


def test_rows_that_may_be_in_two_lists_are_named_in_full(tmp_path):
    path = write_json(tmp_path / "rows.json", {"train": FLAT, "test": FLAT[:1]})
    assert learned(path, "train.text", "train.label")[0] == ROWS
    with pytest.raises(BranchFitError, match="may be in 'train' or 'test'"):
        predicted(path)


CHATS = {
    "openai": lambda *turns: {"messages": [{"role": role, "content": said} for role, said in turns]},
    "parts": lambda *turns: {
        "messages": [{"role": role, "content": [{"type": "text", "text": said}]} for role, said in turns]
    },
    "sharegpt": lambda *turns: {
        "conversations": [
            {"from": {"user": "human", "assistant": "gpt"}.get(role, role), "value": said} for role, said in turns
        ]
    },
    "gemini": lambda *turns: {
        "contents": [{"role": role.replace("assistant", "model"), "parts": [{"text": said}]} for role, said in turns]
    },
}


@given(TABLES, st.sampled_from(list(CHATS)), st.booleans())
def test_a_chat_is_read_back(tmp_path_factory, rows, style, is_parquet):
    chats = [CHATS[style](("system", "Sort it."), ("user", text), ("assistant", label)) for text, label in rows]
    path = tmp_path_factory.getbasetemp() / ("chats.parquet" if is_parquet else "chats.jsonl")
    pd.DataFrame(chats).to_parquet(path) if is_parquet else write_json(path, chats)
    assert learned(path)[0] == rows


def test_the_text_of_a_chat_never_holds_its_label(tmp_path, caplog):
    long = CHATS["openai"](("user", "one"), ("assistant", "a"), ("user", "two"), ("assistant", "b"))
    path = write_json(tmp_path / "chats.jsonl", [long, long | {"label": "own"}, CHATS["openai"](("user", "three"))])
    assert learned(path)[0] == [("one\n\ntwo", "b"), ("one\n\ntwo", "own")]
    assert "several exchanges" in caplog.text and predicted(path, "messages.-2.content")[0] == "two"
