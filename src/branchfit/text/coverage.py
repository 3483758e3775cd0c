"""How well a vocabulary fits a text: a foreign language falls into far more tokens."""

import re
from collections.abc import Iterable
from itertools import islice

from branchfit.text.tokenizer import Document, Tokenizer

_WORD = re.compile(r"[^\W\d_]+")
_WORDS_SAMPLED = 20_000


def pieces_per_letter(tokenizer: Tokenizer, documents: Iterable[Document]) -> float | None:
    """Measured on words alone, since numbers and punctuation split finely in every language."""
    found = (word for document in documents for field in document for word in _WORD.findall(field[:2000]))
    words = list(islice(found, _WORDS_SAMPLED))
    if not words:
        return None
    text, markers = tokenizer.encode([(" ".join(words),), ("",)])
    return (len(text) - len(markers)) / sum(map(len, words))
