"""The model that the README's first command makes points at the words that a reader would."""

import os
import re
from pathlib import Path

import pytest
from support.runs import command

import branchfit

pytestmark = [
    pytest.mark.hub,
    pytest.mark.skipif(
        os.environ.get("BRANCHFIT_TEST_HUB") != "1", reason="set BRANCHFIT_TEST_HUB=1 to download models"
    ),
]

CHECKOUT = Path(__file__).parents[2]
# A language model wrote these reviews, before any was explained. Stars mark the words that carry a sentiment.
PLAIN = [
    "I saw it on Tuesday with my sister and it was *horrible*.",
    "We watched this at home last night and *loved* it.",
    "The second film in the series is *awful*.",
    "My father took me to see it, and it was *wonderful*.",
    "The acting in this movie is *terrible*.",
    "This is an *excellent* film about two brothers.",
    "It runs for two hours and it is *boring*.",
    "The director has made a *brilliant* picture.",
    "I rented the DVD on Friday, and it was a *waste* of money.",
    "The lead actress gives a *superb* performance.",
    "The dialogue is *stupid* from start to finish.",
    "I *enjoyed* every minute of the story.",
    "This is the *worst* thing that I have seen this year.",
    "It is the *best* western of the decade.",
    "My friends and I *hated* the ending.",
    "The scenes in the mountains are *beautiful*.",
    "After reading the book, I found the film *disappointing*.",
    "The children thought that it was *fantastic*.",
    "A *dull* story about a lawyer in Chicago.",
    "A *delightful* comedy about a family in Rome.",
    "The special effects look *ridiculous*.",
    "I went with a colleague, and we both found it *amazing*.",
    "The whole thing is *poorly* written.",
    "Her first film is a *masterpiece*.",
    "The remake that came out in June is *dreadful*.",
    "The cast is *perfect* for these roles.",
    "The plot of the sequel is a *mess*.",
    "It was on television on Sunday, and it is *great*.",
    "The main character is *annoying* in every scene.",
    "This documentary about whales is *outstanding*.",
]
MIXED = [
    ("*Great* soundtrack,", "*terrible* script."),
    ("The acting is *wonderful*,", "but the plot is *awful*."),
    ("The first half is *boring*,", "but the ending is *brilliant*."),
    ("*Beautiful* scenery,", "*dreadful* dialogue."),
    ("I *loved* the music", "and *hated* the characters."),
    ("A *stupid* story,", "with an *excellent* cast."),
    ("The effects are *amazing*,", "although the writing is *poor*."),
    ("The sound is *horrible*,", "yet the photography is *superb*."),
    ("The book was *fantastic*,", "and the film is *disappointing*."),
    ("A *dull* opening,", "then a *perfect* final act."),
]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    arguments = re.findall(r"bin/branchfit (fit .*)", (CHECKOUT / "README.md").read_text(encoding="utf-8"))[0]
    run = tmp_path_factory.mktemp("first") / "run"
    command(*arguments.split(), "--out", run, cwd=CHECKOUT)
    return branchfit.load(run)


def test_a_sentiment_word_comes_first(model):
    wrong = {}
    for review in [*PLAIN, *map(" ".join, MIXED)]:
        words = model.explain(review.replace("*", "")).words
        strongest = max(words, key=lambda word: abs(word.contributions["pos"]))
        if f"*{strongest.text}*" not in review:
            wrong[review] = strongest.text
    assert len(wrong) <= 4, wrong


def test_the_halves_of_a_mixed_review_have_opposite_signs(model):
    wrong = {}
    for halves in MIXED:
        first, second = (half.replace("*", "") for half in halves)
        sums = [0, 0]
        for word in model.explain(f"{first} {second}").words:
            sums[word.start > len(first)] += word.contributions["pos"]
        if sums[0] * sums[1] >= 0:
            wrong[halves] = sums
    assert len(wrong) <= 2, wrong
