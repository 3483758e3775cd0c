"""The writing systems of letters, and those that a vocabulary knows."""

import unicodedata
from collections import Counter
from collections.abc import Iterable
from functools import cache

LATIN = "LATIN"
# English BERT has under 500 tokens of any other script, and XLM-R has over 1,000 for each that it was trained on.
_TOKENS_OF_A_KNOWN_SCRIPT = 750
# A small vocabulary has fewer than that even of its main script.
_SHARE_OF_A_KNOWN_SCRIPT = 0.1
_SAME_SCRIPT = {"KATAKANA": "HIRAGANA", "KATAKANA-HIRAGANA": "HIRAGANA", "IDEOGRAPHIC": "CJK"}


@cache
def script_of(character: str) -> str:
    """The first word of a letter's Unicode name, such as LATIN or CJK. Empty for what is no letter."""
    letter = unicodedata.normalize("NFKC", character)[:1]
    if not letter.isalpha():
        return ""
    script = unicodedata.name(letter, "").partition(" ")[0]
    return _SAME_SCRIPT.get(script, script)


def known_scripts(tokens: Iterable[str]) -> frozenset[str]:
    """Of other scripts a vocabulary has little more than the alphabet, and its encoder has seen too little text."""
    counts = Counter(next(filter(None, map(script_of, token)), "") for token in tokens)
    del counts[""]
    needed = min(_TOKENS_OF_A_KNOWN_SCRIPT, _SHARE_OF_A_KNOWN_SCRIPT * counts.total())
    return frozenset(script for script, count in counts.items() if count >= needed)
