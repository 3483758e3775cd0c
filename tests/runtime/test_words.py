"""Words and sentences, from tokens of any size."""

import re
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from branchfit_runtime import Explanation, Token


def explained(text, spans=None):
    """Each token, by default a character, contributes 1. So does a marker at each end."""
    spans = [(at, at + 1) for at in range(len(text))] if spans is None else spans
    tokens = [Token("text", *span, "", 0.1, None, {"a": 1.0}) for span in [(None, None), *spans, (None, None)]]
    return Explanation({"text": text}, {"value": 0.0}, True, "", {"a": len(tokens) + 0.5}, {"a": 0.5}, tokens)


@pytest.mark.parametrize(
    "words",
    [
        "I| don't| like| useState|.",
        "It’s| a| well-made| use_effect|,| 1,000.50| at| 10:30|!!!",
        "'|Café|'| -| 좋은| 영화| हिन्दी| می\u200cخواهم",
        "so| 👩🏽\u200d💻|❤️|🇵🇱|🇫🇷| :)",
    ],
)
def test_words_are_whole(words):
    assert [word.text for word in explained(words.replace("|", "")).words] == words.replace(" ", "").split("|")


def test_a_script_without_spaces_has_its_tokens_as_words():
    explanation = explained("酒店很好。อาหารดี", [(0, 2), (2, 4), (4, 5), (5, 10), (10, 11), (11, 12)])
    assert [word.text for word in explanation.words] == ["酒店", "很好", "。", "อาหาร", "ดี"]


def test_spaces_go_to_the_next_word_and_later_bytes_to_their_character():
    explanation = explained("a 🎬 b ", [(0, 1), (1, 2), (2, 3), (3, 3), (3, 3), (3, 5), (5, 6)])
    assert [(word.text, word.contributions["a"]) for word in explanation.words] == [("a", 1), ("🎬", 4), ("b", 2)]
    assert explanation.starting_point == {"a": 2.5}


@pytest.mark.parametrize(
    "sentences",
    [
        'Dr. J. Smith paid 3.50 for it.| "Why?"| see example.com, e.g. here...| Fine',
        "a dull film .| but it ends !",
        "Hello,|\nThe line is\nwrapped|\n\nthanks",
        "很好。|不推荐！|好",
        "อาหารดี| แพง",
    ],
)
def test_sentences(sentences):
    explanation = explained(sentences.replace("|", ""))
    assert [sentence.text for sentence in explanation.sentences] == re.split(r"\|\s*", sentences)


@given(st.text(" \n\0a1.'-é\u0301\u200d🎬🏽好。", max_size=20), st.lists(st.integers(0, 20)))
def test_words_and_sentences_keep_their_order_and_every_contribution(text, cuts):
    bounds = sorted([0, len(text), *(min(cut, len(text)) for cut in cuts)])
    explanation = explained(text, list(pairwise(bounds)))
    for passages in (explanation.words, explanation.sentences):
        offsets = [offset for passage in passages for offset in (passage.start, passage.end)]
        assert offsets == sorted(offsets)
        assert all(passage.text == text[passage.start : passage.end].strip() != "" for passage in passages)
        assert sum(passage.contributions["a"] for passage in passages) == (len(bounds) - 1 if text.strip() else 0)
