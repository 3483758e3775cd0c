"""Find the texts that are copies of one another: replies, forwards, quotations and small edits, in any script.

Texts with the same words, once reply prefixes, punctuation and reference numbers are gone, are copies. The others are
compared by their shingles, which are their words and pairs of words, weighted by inverse document frequency:

    containment = the weight that two texts share / the weight of the lighter one

A shingle that many texts have is boilerplate, such as a signature or a form's headings, and weighs nothing. Only texts
that share rare shingles are compared, so the time grows with the number of texts, and not with its square. Since a typo
makes new shingles, which weigh most, those texts are also compared letter by letter.
"""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from itertools import count, pairwise

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from branchfit.data.readers.rows import repeat_key
from branchfit.text.tokenizer import Document

# "Re:", "Fwd:", "AW:", "Отв:", "回复:" and the like.
_REPLY_PREFIXES = re.compile(r"^(?:[\s>]*[^\W\d]{1,4} ?:)+")
_REFERENCE_NUMBER = re.compile(r"# ?\d+|\d{4,}")
_DIGITS = re.compile(r"\d+")
# Scripts with no spaces. A Chinese or Japanese character stands for a word, as do three letters of Thai or its kin.
_IDEOGRAPH = re.compile(r"[\u2e80-\u9fff\uf900-\ufaff]")
_UNSPACED_LETTER = re.compile(r"(?=([\u0e00-\u0fff\u1000-\u109f\u1780-\u17ff]{1,3})).")

# In a shorter text, a small number may be the message, as in "2 stars".
_WORDS_TO_IGNORE_NUMBERS = 6
_MOST_WORDS_COMPARED = 400

# A shingle is boilerplate if more texts have it than this, or than this share of a large file.
_BOILERPLATE_TEXTS = 20
_BOILERPLATE_SHARE = 0.005
# In a small file, so is one that over a third of the texts have, if those are more than a few.
_SMALL_FILE_SHARE = 1 / 3
_FEW_TEXTS = 4

_LEAST_CONTAINMENT = 0.65
# Texts that share this many weighted shingles, which is about a sentence, may differ in all else: one quotes the other.
_SHINGLES_OF_A_QUOTATION = 16
# Those that share fewer must be alike as wholes too, or a phrase would tie together all the texts that use it.
_LEAST_SHARE_OF_THE_HEAVIER = 0.5
_LEAST_UNWEIGHTED_CONTAINMENT = 0.7

# Two typos change a text's length, and its pairs of letters, by at most so many.
_LETTERS_OF_TYPOS = 2
_LETTER_PAIRS_OF_TYPOS = 8

# Each text looks for its copies with this many of its rare shingles.
_PROBES = 16
_LEAST_SHARE_OF_PROBES = 0.25
_TEXTS_AT_ONCE = 2000
# Knuth's multiplicative hash.
_SCRAMBLE = 2654435761

Indices = NDArray[np.int64]


def near_repeats(documents: Sequence[Document]) -> list[int]:
    """A number for each document, which it shares with its copies."""
    numbers: dict[str | int, int] = {}
    by_document = {}
    for document in dict.fromkeys(documents):
        by_document[document] = numbers.setdefault(_wording(document) or repeat_key(document), len(numbers))
    wordings = [wording if isinstance(wording, str) else "" for wording in numbers]
    leaders = _leaders(_alike_pairs(wordings))
    return [leaders.get(number, number) for number in map(by_document.__getitem__, documents)]


def _wording(document: Document) -> str:
    """Its words, with a space between them."""
    fields = (unicodedata.normalize("NFKC", field).casefold() for field in document)
    text = " ".join(_REPLY_PREFIXES.sub("", field) for field in fields)
    text = _REFERENCE_NUMBER.sub(" ", text).translate(_punctuation_to_spaces())
    if not text.isascii():
        text = _UNSPACED_LETTER.sub(r" \1 ", _IDEOGRAPH.sub(r" \g<0> ", text))
    words = _DIGITS.sub(" ", text).split()
    return " ".join(words if len(words) >= _WORDS_TO_IGNORE_NUMBERS else text.split())


@cache
def _punctuation_to_spaces() -> dict[int, str]:
    """With the mathematical signs, among which are the quoting marks > and |."""
    return {code: " " for code in range(0x10000) if unicodedata.category(chr(code)).startswith(("P", "Sm"))}


def _shingles(wordings: Sequence[str]) -> sparse.csr_array:
    """[texts, shingles]: 1 where a text has one."""
    vocabulary: dict[str, int] = defaultdict(count(1).__next__)
    shingles = [np.zeros(0, np.int64)]
    for wording in wordings:
        words = _DIGITS.sub(" ", wording).split(maxsplit=_MOST_WORDS_COMPARED)[:_MOST_WORDS_COMPARED]
        ids = [vocabulary[word] for word in words]
        pairs = (first << 32 | second for first, second in pairwise(ids))
        shingles.append(np.fromiter({*ids, *pairs}, np.int64))
    starts = np.cumsum([len(of_text) for of_text in shingles])
    distinct, columns = np.unique(np.concatenate(shingles), return_inverse=True)
    matrix = sparse.csr_array((np.ones(len(columns), np.float32), columns, starts), (len(wordings), len(distinct)))
    matrix.sort_indices()
    return matrix


def _weights(texts_with: Indices, texts: int) -> NDArray[np.float64]:
    most = max(_FEW_TEXTS, min(_BOILERPLATE_TEXTS, _SMALL_FILE_SHARE * texts), _BOILERPLATE_SHARE * texts)
    return np.where(texts_with <= most, np.log1p(texts / texts_with), 0)


def _leaders(pairs: Iterable[tuple[int, int]]) -> dict[int, int]:
    """For each text in a pair, the one whose group it joins: it is a copy of that one, or of one of its copies.

    Longer chains are cut, since they lead from a text to others that are nothing like it.
    """
    neighbours = defaultdict(set)
    for first, second in pairs:
        neighbours[first].add(second)
        neighbours[second].add(first)
    leaders: dict[int, int] = {}
    for leader in sorted(neighbours, key=lambda text: (-len(neighbours[text]), text)):
        if leader not in leaders:
            copies = [text for text in neighbours[leader] if text not in leaders]
            for text in (leader, *copies, *(further for copy in copies for further in neighbours[copy])):
                leaders.setdefault(text, leader)
    return leaders


def _alike_pairs(wordings: Sequence[str]) -> Iterator[tuple[int, int]]:
    shingles = _shingles(wordings)
    texts_with = np.bincount(shingles.indices)
    weights = _weights(texts_with, len(wordings))
    text_weights = shingles @ weights
    sizes = np.diff(shingles.indptr)
    lengths = np.array([len(wording) for wording in wordings])
    for pairs in _candidate_pairs(shingles[:, (weights > 0) & (texts_with <= _BOILERPLATE_TEXTS)]):
        shared = shingles[pairs[:, 0]].multiply(shingles[pairs[:, 1]])
        shared_weight = shared @ weights
        shared_size = shared.sum(1)
        contained = shared_weight >= _LEAST_CONTAINMENT * text_weights[pairs].min(1)
        quoted = shared @ np.sign(weights) >= _SHINGLES_OF_A_QUOTATION
        alike_as_wholes = shared_weight >= _LEAST_SHARE_OF_THE_HEAVIER * text_weights[pairs].max(1)
        alike_as_wholes &= shared_size >= _LEAST_UNWEIGHTED_CONTAINMENT * sizes[pairs].min(1)
        alike = contained & (quoted | alike_as_wholes)
        yield from pairs[alike].tolist()
        close = (np.ptp(lengths[pairs], axis=1) <= _LETTERS_OF_TYPOS) & (2 * shared_size >= sizes[pairs].min(1))
        for first, second in pairs[close & ~alike].tolist():
            if _differ_by_typos(wordings[first], wordings[second]):
                yield first, second


def _differ_by_typos(first: str, second: str) -> bool:
    letter_pairs = Counter(pairwise(first))
    letter_pairs.subtract(pairwise(second))
    return sum(map(abs, letter_pairs.values())) <= _LETTER_PAIRS_OF_TYPOS


def _candidate_pairs(rare: sparse.csr_array) -> Iterator[Indices]:
    """In batches [pairs, 2]: each text, with those that have a good share of a sample of its rare shingles."""
    texts_with = rare.T.tocsr()
    for start in range(0, rare.shape[0], _TEXTS_AT_ONCE):
        probes = _sampled(rare[start : start + _TEXTS_AT_ONCE])
        hits = (probes @ texts_with).tocoo()
        likely = (hits.data >= _LEAST_SHARE_OF_PROBES * probes.sum(1)[hits.row]) & (hits.row + start != hits.col)
        if likely.any():
            yield np.stack([hits.row[likely] + start, hits.col[likely]], 1)


def _sampled(shingles: sparse.csr_array) -> sparse.csr_array:
    """Up to `_PROBES` of each text's, chosen by a hash so that they come from all over it."""
    entries = shingles.tocoo()
    order = np.lexsort((entries.col.astype(np.int64) * _SCRAMBLE % 2**32, entries.row))
    kept = order[np.arange(len(order)) - shingles.indptr[entries.row] < _PROBES]
    return sparse.csr_array((entries.data[kept], (entries.row[kept], entries.col[kept])), shingles.shape)
