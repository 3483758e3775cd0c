"""Where a text's words and sentences lie. The rules follow Unicode's (UAX 29), and need no dictionary.

A word keeps its inner apostrophes and hyphens, and a number its separators. A run of punctuation is one unit, and so is
an emoji with its modifiers. In a script without spaces only the tokenizer knows the words, so there a unit is a token.
"""

import re
import unicodedata
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

# Each character is replaced by a letter for its kind, since `re` knows no Unicode categories.
_UNIT = re.compile(
    r"""
    [wd] (?: [wdmj] | [-'](?=[wd]) | (?<=d)[.](?=d) )*  # A word or a number
    | ff                                                # A flag
    | [-'.p]+ m*                                        # Punctuation
    | \S (?: m | js? )*                                 # Any other character, with its marks and joined symbols
    """,
    re.VERBOSE,
)
_KINDS = {"_": "w", "\u200d": "j", "\u200b": " ", "'": "'", "’": "'", "-": "-", ".": ".", ",": ".", ":": "."}
_KINDS_BY_CATEGORY = {"L": "w", "N": "d", "M": "m", "P": "p"}
_SCRIPTS_WITHOUT_SPACES = ("CJK", "IDEOGRAPHIC", "HIRAGANA", "KATAKANA", "HALFWIDTH KATAKANA", "TIBETAN", "MYANMAR")
# In these a space ends a sentence.
_SCRIPTS_WITHOUT_STOPS = ("THAI", "LAO", "KHMER")

_ENDS_BEFORE_A_SPACE = re.compile("[.!?…؟۔։።]")
_ENDS_ANYWHERE = re.compile("[。！？｡।॥။។]")
# A full stop after one of these, or after an initial, ends no sentence.
_ABBREVIATIONS = frozenset({"Mr", "Mrs", "Ms", "Dr", "Prof", "St", "vs"})


@dataclass
class Stretch:
    """Characters of a text, and the tokens or words that lie in them."""

    start: int
    end: int
    members: list[int]


def find_words(text: str, tokens: Sequence[tuple[int, int]]) -> list[Stretch]:
    """`tokens` are offsets, in order. Each is in one word, unless the text is blank. One that spans two joins them."""
    units = [match.span() for match in _UNIT.finditer("".join(map(_kind, text)))]
    if not units:
        return []
    starts = [start for start, _ in units]
    ends = [end for _, end in units]
    words: list[Stretch] = []
    for index, (start, end) in enumerate(tokens):
        # A token of spaces belongs to the word that follows it.
        first = min(bisect_right(ends, start), len(units) - 1)
        last = max(bisect_left(starts, end) - 1, first)
        # One with no characters is a later byte of the token before it.
        is_continuation = start == end and index > 0 and tokens[index - 1][1] == start
        if words and (is_continuation or starts[first] < words[-1].end):
            words[-1].members.append(index)
            if not is_continuation:
                words[-1].end = max(words[-1].end, ends[last])
        else:
            words.append(Stretch(starts[first], ends[last], [index]))
    return words


def find_sentences(text: str, words: Sequence[tuple[int, int]]) -> list[Stretch]:
    """`words` are offsets, in order. Each is in one sentence."""
    sentences: list[Stretch] = []
    for index, (start, end) in enumerate(words):
        if sentences and not _opens_a_sentence(text, words, index):
            sentences[-1].members.append(index)
            sentences[-1].end = end
        else:
            sentences.append(Stretch(start, end, [index]))
    return sentences


def _opens_a_sentence(text: str, words: Sequence[tuple[int, int]], index: int) -> bool:
    previous_start, previous_end = words[index - 1]
    start = words[index][0]
    previous = text[previous_start:previous_end]
    gap = text[previous_end:start]
    # A single break before a small letter only wraps a line.
    if gap.count("\n") > text[start].islower() or _ENDS_ANYWHERE.search(previous):
        return True
    if not gap:
        return False
    # Words between these two were not read, and are no part of a sentence that decided.
    if any(_kind(character) in "wds" for character in gap):
        return True
    if _is_in(previous[-1], _SCRIPTS_WITHOUT_STOPS) and _is_in(text[start], _SCRIPTS_WITHOUT_STOPS):
        return True
    if previous == "." and index > 1 and words[index - 2][1] == previous_start:
        stem = text[slice(*words[index - 2])]
        return not (stem in _ABBREVIATIONS or (len(stem) == 1 and stem.isalpha()))
    return _kind(previous[-1]) not in "wd" and bool(_ENDS_BEFORE_A_SPACE.search(previous))


@cache
def _kind(character: str) -> str:
    if character in _KINDS:
        return _KINDS[character]
    if character.isspace():
        return " "
    if _is_in(character, ("REGIONAL INDICATOR",)):
        return "f"
    category = unicodedata.category(character)
    if category == "Cf" or _is_in(character, ("EMOJI MODIFIER",)):
        return "m"
    if category[0] == "L" and _is_in(character, _SCRIPTS_WITHOUT_SPACES + _SCRIPTS_WITHOUT_STOPS):
        return "s"
    return _KINDS_BY_CATEGORY.get(category[0], "s")


def _is_in(character: str, families: tuple[str, ...]) -> bool:
    return unicodedata.name(character, "").startswith(families)
