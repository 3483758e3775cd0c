"""Which tokens of a long text are read."""

import numpy as np
import pytest

from branchfit.fitting.excerpts import MOST_KEPT, TokenCounts, excerpt_tokens, learned_positions
from branchfit.runtime.excerpts import excerpted

OPENING, CLOSING = 1, 2


def reports(rows=60, seed=0):
    """A long template and a log, with a few words of the row's class somewhere in the log."""
    random = np.random.default_rng(seed)
    texts, places = [], []
    for row in range(rows):
        log = random.integers(1000, 1400, 400)
        place = int(random.integers(0, 395))
        log[place : place + 3] = 10 * (1 + row % 2) + np.arange(3)
        texts.append(np.concatenate([[OPENING], np.arange(100, 200), log, [CLOSING]]))
        places.append(101 + place + 1)
    return texts, places, np.eye(2, dtype=np.float32)[np.arange(rows) % 2]


def test_the_deciding_words_are_found_after_a_template_and_inside_a_log():
    texts, places, memberships = reports()
    for ids, place, positions in zip(texts, places, learned_positions(texts, memberships, 96), strict=True):
        assert len(positions) == 96 and (np.diff(positions) > 0).all()
        assert {0, 31, place, len(ids) - 1} <= set(positions.tolist())


def test_they_are_found_in_new_texts_too():
    texts, _, memberships = reports()
    excerpts = TokenCounts(texts, memberships).excerpts(96)
    new, places, _ = reports(seed=1)
    assert all(place in excerpts.positions(ids) for ids, place in zip(new, places, strict=True))
    once = excerpted(new, excerpts)
    assert all(map(np.array_equal, once, excerpted(once, excerpts)))


@pytest.mark.parametrize("place", [0, 1, 2])
def test_a_short_field_is_read_wherever_it_stands(place):
    texts, _, memberships = reports()
    short = np.arange(500, 510)
    for row, ids in enumerate(texts):
        fields = [ids[1:250], ids[250:-1]]
        fields.insert(place, short)
        texts[row] = np.concatenate([[OPENING], *(np.append(field, CLOSING) for field in fields)])
    in_training = texts[0][learned_positions(texts, memberships, 120, CLOSING)[0]]
    [when_new] = excerpted(texts[:1], TokenCounts(texts, memberships, CLOSING).excerpts(120))
    assert set(short) <= set(in_training) and set(short) <= set(when_new)


def test_a_short_text_is_whole_beside_long_ones():
    texts, _, memberships = reports()
    texts[0] = texts[0][:96]
    assert learned_positions(texts, memberships, 96)[0].tolist() == list(range(96))


def test_excerpts_do_not_give_away_labels_that_the_texts_do_not():
    """Otherwise cross-validation would score texts that were cut to suit their own labels."""
    random = np.random.default_rng(0)
    texts = [random.integers(0, 2000, 2000) for _ in range(60)]
    labels = np.arange(60) % 2
    positions = learned_positions(texts, np.eye(2, dtype=np.float32)[labels], 96)
    holds = np.array([np.bincount(ids, minlength=2000) > 0 for ids in texts], float)
    leanings = []
    for row, (ids, read) in enumerate(zip(texts, positions, strict=True)):
        others = np.arange(60) != row
        towards_own = holds[others & (labels == labels[row])].mean(0) - holds[labels != labels[row]].mean(0)
        leanings.append(towards_own[ids[read]].mean() - towards_own[ids].mean())
    assert abs(np.mean(leanings)) < 0.003


def test_a_head_keeps_a_bounded_list_without_the_words_of_single_texts():
    random = np.random.default_rng(0)
    texts = [np.append(random.integers(0, 5000, 400), 10_000 + row) for row in range(200)]
    excerpts = TokenCounts(texts, np.eye(2, dtype=np.float32)[np.arange(200) % 2]).excerpts(96)
    assert len(excerpts.ids) == MOST_KEPT and max(excerpts.ids) < 10_000


@pytest.mark.parametrize(
    ("lengths", "effort", "tokens"),
    [
        ([600] * 300, "normal", 256),
        ([1000] * 300, "best", 512),
        ([2000] * 100, "normal", 750),
        ([2000] * 16, "normal", None),
        ([300] * 1000, "normal", None),
    ],
    ids=["long", "best", "fewer", "few", "little to save"],
)
def test_texts_are_cut_only_where_that_saves_much(lengths, effort, tokens):
    assert excerpt_tokens(lengths, effort) == tokens
