"""A hybrid head's linear terms, against a plain reading of their formula."""

import math
from collections import Counter
from itertools import pairwise

import pytest
import torch

from branchfit.data.batches import length_mask
from branchfit.nn.terms import LinearTerms, ngram_keys

TEXTS = [[5, 7, 5, 7, 9], [7], [3, 4, 3]]
KNOWN = [(5,), (7,), (5, 7), (7, 9)]


def key(ngram):
    ids = torch.tensor([ngram])
    return ngram_keys(ids, ids >= 0)[0, -1, len(ngram) - 1].item()


@pytest.fixture
def case():
    generator, ngrams = torch.Generator().manual_seed(0), sorted(KNOWN, key=key)
    terms = LinearTerms(6, 2)
    weights = {"centre": (6,), "mean_weight": (6, 2), "ngram_weight": (4, 2)}
    state = {name: torch.randn(shape, generator=generator) for name, shape in weights.items()}
    terms.load_state_dict(state | {"keys": torch.tensor(list(map(key, ngrams))), "idf": torch.arange(1, 5)}, False)
    # The padding holds a known token, which must not count.
    ids = torch.tensor([[*text, *[5] * (5 - len(text))] for text in TEXTS])
    return terms, ngrams, torch.randn(3, 5, 6, generator=generator), ids, length_mask(list(map(len, TEXTS)))


def test_the_logits_follow_the_formula(case):
    terms, ngrams, states, ids, mask = case
    for text, own, found in zip(TEXTS, states, terms(states, ids, mask), strict=True):
        centred = own[: len(text)].mean(0) - terms.centre
        counts = Counter([*zip(text), *pairwise(text)])
        x = torch.tensor([(1 + math.log(counts[g])) * (at + 1) if counts[g] else 0.0 for at, g in enumerate(ngrams)])
        wanted = centred / centred.norm() @ terms.mean_weight + x / x.norm().clamp(min=1e-9) @ terms.ngram_weight
        torch.testing.assert_close(found, wanted)


def test_contributions_add_up_and_an_ngram_is_shared_among_its_tokens(case):
    terms, ngrams, states, ids, mask = case
    parts = terms.contributions(states, ids, mask)
    torch.testing.assert_close(parts.sum(1), terms(states, ids, mask))
    assert not parts[~mask].any()
    terms.mean_weight.zero_()
    terms.ngram_weight.zero_()[ngrams.index((7, 9))] = 1
    shares = terms.contributions(states, ids, mask)[0, :, 0].tolist()
    assert shares[:3] == [0, 0, 0] and shares[3] == shares[4] > 0


def test_the_order_of_an_ngrams_tokens_counts():
    assert len({key(ngram) for ngram in [(5,), (7,), (5, 7), (7, 5), (0,), (0, 0), (0, 5), (5, 0)]}) == 8
