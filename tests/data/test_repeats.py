"""Which rows count as repeats of one another."""

import random

import pytest

from branchfit.data import near_repeats
from branchfit.data.check import describe_repeats, repeats_of_train
from branchfit.data.labelled import LabelledRow
from branchfit.data.repeats import members, repeat_groups
from branchfit.data.splits import folds, hold_out
from branchfit.tasks.single_label import SingleLabel

# The first letter of each, and what stands between its words.
SCRIPTS = {"latin": ("a", " "), "russian": ("а", " "), "arabic": ("ا", " "), "chinese": ("一", ""), "thai": ("ก", "")}
SIGNATURE = (
    "Kind regards, Ann Lee, Head of Accounts. This message is confidential. If it reached you in error, delete it."
)


def texts(count, script="latin", words=12, seed=0):
    draw = random.Random(seed)
    first, space = SCRIPTS[script]
    letters = [chr(ord(first) + offset) for offset in range(2000 if script == "chinese" else 20)]
    vocabulary = ["".join(draw.choices(letters, k=2 if script == "chinese" else 5)) for _ in range(5000)]
    return [space.join(draw.choices(vocabulary, k=words)) for _ in range(count)]


def groups_of(rows):
    return members(repeat_groups([(text,) for text in rows]))


@pytest.mark.parametrize("script", SCRIPTS)
def test_replies_signatures_quotations_and_edits_join_their_text_and_no_other(script):
    rows = []
    for number, (text, other) in enumerate(zip(texts(40, script), texts(40, script, seed=1), strict=True)):
        rows += [
            text,
            f"RE: Fwd: {text} [Ticket #{4000 + number}]",
            f"回复：{text} ({number})",
            f"{text}\n\n{SIGNATURE}",
            f"{other}\n\nOn Monday, Ann wrote:\n> {text}",
            text[:9] + text[10:],
        ]
    assert groups_of(rows) == [list(range(start, start + 6)) for start in range(0, 240, 6)]


def test_a_text_forwarded_very_often_is_one_group():
    rows = [f"Fwd: {text} ticket {number}" for text in texts(3) for number in range(60)]
    assert list(map(len, groups_of(rows))) == [60] * 3


@pytest.mark.parametrize("count", [12, 300])
@pytest.mark.parametrize(
    "template", ["Dear team, I write to you about my last order: {}. " + SIGNATURE, "Where is {}?"]
)
def test_texts_that_share_only_a_template_stay_apart(template, count):
    assert len(groups_of([template.format(text) for text in texts(count, words=3)])) == count


def test_a_chain_of_small_changes_does_not_join_its_ends():
    words = texts(1, words=300)[0].split()
    groups = groups_of([" ".join(words[start : start + 12]) for start in range(0, 288, 2)])
    assert 1 < max(map(len, groups)) <= 9


def test_texts_with_no_words_repeat_only_if_they_are_equal():
    assert groups_of([":)", ":(", "", "😍", "🤮", "1", "2", ":)"]) == [[0, 7], [1], [2], [3], [4], [5], [6]]
    assert groups_of(["?"]) == [[0]]


def test_the_comparisons_grow_with_the_rows_and_not_with_their_square(monkeypatch):
    compared, candidates = [], near_repeats._candidate_pairs
    monkeypatch.setattr(near_repeats, "_candidate_pairs", lambda rare: compared.extend(candidates(rare)) or compared)
    rows = [f"{text} {ending}" for text in texts(2500) for ending in ("thanks", SIGNATURE)]
    assert len(groups_of(rows)) == 2500
    assert sum(map(len, compared)) <= 2 * len(rows)


def test_a_stock_answer_is_in_every_fold_and_a_forwarded_text_in_one():
    forwarded, *others = texts(201)
    rows = [(text,) for text in ["Nothing"] * 30 + [forwarded] * 30 + others]
    parts = folds(rows, ["none"] * 30 + ["some"] * 230, 3, seed=0)
    assert [sum(row < 30 for row in part) for part in parts] == [10, 10, 10]
    assert sorted(sum(30 <= row < 60 for row in part) for part in parts) == [0, 0, 30]


def test_a_stock_answer_is_known_beside_its_long_question():
    question = "What could we have done to make your stay with us better?"
    assert len(set(repeat_groups([(question, text) for text in ["Nothing"] * 30 + texts(100)]))) == 130


def test_short_texts_that_were_copied_like_the_rest_are_no_stock_answers():
    assert len(groups_of(texts(24, words=2) * 10)) == 24
    assert len(groups_of(texts(24, words=2) * 10 + texts(100))) == 124
    assert len(groups_of((["Nothing"] * 30 + texts(100)) * 3)) == 130


def table(rows, file="train"):
    return [LabelledRow((text,), ("ab"[len(text) % 2],), None, f"{file} line {n}") for n, text in enumerate(rows, 2)]


def test_near_repeats_stay_on_one_side_of_a_hold_out():
    rows = table([f"Re: {text} #{copy}" for text in texts(50) for copy in range(3)])
    train, held = ({row.document[0][:40] for row in side} for side in hold_out(rows, 0.2, SingleLabel(), seed=0))
    assert (len(train), len(held)) == (40, 10)


def test_the_check_counts_near_repeats_and_warns_of_those_in_test_but_not_of_stock_answers():
    *trained, new = texts(101)
    train = table([*trained, f"Re: {trained[0]}", f"Fwd: {trained[1]} #12", *["No"] * 9])
    test = table([new, "No", f"Re: {trained[5]}", trained[6]], "test")
    assert [line.split(": ")[-1] for line in describe_repeats(train)] == ["8", "2"]
    exact, near = repeats_of_train({"train": train, "test": test})
    assert "also stand in train flatter the score: 1 of 4, the first at test line 5" in exact
    assert "nearly repeat a training row may flatter the score: 1 of 4, the first at test line 4" in near
