"""The words that a report lists for each class."""

import re
from html import unescape

import pytest
from support.encoder_zoo import pretrained
from support.runs import sample_rows, train, write_csv

from branchfit.inference.model import Model
from branchfit.reports import report as writer

PLANTED = "Zanzibar"


def listed(run):
    """Each class's words, and how many of its rows were read."""
    html = (run / "report.html").read_text(encoding="utf-8")
    [table] = re.findall(r'<table class="class-words">.*?</table>', html, re.DOTALL)
    rows = re.findall(r'<th scope="row"><bdi>(.*?)</bdi></th><td>(\d+)</td>(.*?)</tr>', table, re.DOTALL)
    words = {unescape(title): list(map(unescape, re.findall("<bdi>(.*?)</bdi>", cell))) for title, _, cell in rows}
    return words, {unescape(title): int(count) for title, count, _ in rows}


def fitted(folder, encoder, rows, *arguments):
    data = write_csv(folder / "train.csv", rows)
    quick = "experiment=auto", "baselines=[]", "data.folds=2", "save.report=true"
    return train(folder / "run", f"pretrained={encoder}", f"data.train={data}", *quick, *arguments)


def planted_rows(cells, planted_in, length=60, place=1):
    """Reviews, cut between words, that have nothing to do with their cells. One cell's hold a word at this `place`."""
    rows = []
    for index, (text, _) in enumerate(sample_rows()[:48]):
        words = text[:length].split()[:-1]
        cell = cells[index % len(cells)]
        if cell == planted_in:
            words.insert(round(place * len(words)), PLANTED)
        rows.append((" ".join(words), cell))
    return rows


@pytest.mark.parametrize(
    ("task", "cells", "title"),
    [
        ("single_label", ["<b>", "c", "d"], "<b>"),
        ("multi_label", ["a,b", "b", "", "c"], "a"),
        ("regression", [10, 20], "lower values"),
        ("regression", [20, 10], "higher values"),
    ],
)
def test_a_word_planted_in_one_class_comes_first_for_it(tmp_path, tiny_lm, task, cells, title):
    words, _ = listed(fitted(tmp_path, tiny_lm, planted_rows(cells, cells[0]), f"task={task}"))
    assert words[title][0] == PLANTED
    assert PLANTED not in words.get("c", [])


def test_a_planted_word_comes_first_through_a_transformer_and_its_adapter(tmp_path, tmp_path_factory):
    encoder = pretrained(tmp_path_factory, "masked")
    words, _ = listed(fitted(tmp_path, encoder, planted_rows(["a", "b", "c"], "b"), "schedule=adapter"))
    assert [title for title in words if PLANTED in words[title]] == ["b"]
    assert words["b"][0] == PLANTED


@pytest.mark.parametrize("place", [0.5, 1], ids=["in the middle", "as a signature"])
def test_a_word_planted_in_long_texts_is_found_within_the_budget(tmp_path, monkeypatch, tiny_lm, place):
    explain, explained = Model.explain, []

    def counting(model, documents, *arguments, **options):
        explained.append(sum(map(len, model.tokenizer.encode(documents))))
        return explain(model, documents, *arguments, **options)

    monkeypatch.setattr(Model, "explain", counting)
    monkeypatch.setattr(writer, "_TRAINING_TOKENS", 3000)
    words, rows = listed(fitted(tmp_path, tiny_lm, planted_rows(["a", "b"], "a", length=900, place=place)))
    assert words["a"][0] == PLANTED
    assert 2000 < explained[0] <= 3000
    assert rows == {"a": 24, "b": 24}


def test_a_head_that_cannot_be_split_lists_no_words(tmp_path, tiny_lm):
    arguments = "head=concat", "data.sample=20", "data.test_sample=4", "data.folds=null", "save.report=true"
    assert "What it learned" not in (train(tmp_path, f"pretrained={tiny_lm}", *arguments) / "report.html").read_text()
