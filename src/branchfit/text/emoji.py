"""Emoji as their Unicode names, for a vocabulary in which they would all be one unknown token."""

import re
import unicodedata
from bisect import bisect_left, bisect_right
from collections.abc import Mapping
from itertools import product
from string import ascii_lowercase
from typing import NamedTuple

_PICTURES = (
    "\u203c\u2049\u231a\u231b\u2328\u23e9-\u23fa\u2600-\u27bf\u2b05-\u2b07\u2b1b\u2b1c\u2b50\u2b55"
    "\U0001f004\U0001f0cf\U0001f170-\U0001f19a\U0001f1e6-\U0001f1ff\U0001f300-\U0001f6ff\U0001f7e0-\U0001f7f0"
    "\U0001f90c-\U0001f9ff\U0001fa70-\U0001faff"
)
# Variation selectors, the keycap, skin tones and the tags of regional flags. They leave an emoji's meaning as it is.
_MODIFIERS = "\ufe0e\ufe0f\u20e3\U0001f3fb-\U0001f3ff\U000e0020-\U000e007f"
_JOINER = "\u200d"
_FIRST_FLAG_LETTER = 0x1F1E6
_LAST_CODE_POINT_OF_PICTURES = 0x1FAFF

SEQUENCE = re.compile(
    f"[\U0001f1e6-\U0001f1ff]{{2}}|[{_PICTURES}{_MODIFIERS}](?:[{_MODIFIERS}]|{_JOINER}[{_PICTURES}]){{0,16}}"
)
"""What is drawn as one emoji."""

# A name is several tokens long, so a flood of emoji would otherwise multiply a text's cost.
MOST_NAMED = 1000

# Their Unicode names describe a glyph in ink, such as "heavy black heart".
_RENAMED = {"\u2764": "red heart", "\u263a": "smiling face", "\u2639": "frowning face", "\u2705": "check mark"}
# Python 3.11 does not know these, and a model must read a text alike under every Python.
_SINCE_UNICODE_15 = {
    "\U0001f6dc": "wireless",
    "\U0001fa75": "light blue heart",
    "\U0001fa76": "grey heart",
    "\U0001fa77": "pink heart",
    "\U0001fa87": "maracas",
    "\U0001fa88": "flute",
    "\U0001faad": "folding hand fan",
    "\U0001faae": "hair pick",
    "\U0001faaf": "khanda",
    "\U0001fabb": "hyacinth",
    "\U0001fabc": "jellyfish",
    "\U0001fabd": "wing",
    "\U0001fabf": "goose",
    "\U0001face": "moose",
    "\U0001facf": "donkey",
    "\U0001fada": "ginger root",
    "\U0001fadb": "pea pod",
    "\U0001fae8": "shaking face",
    "\U0001faf7": "leftwards pushing hand",
    "\U0001faf8": "rightwards pushing hand",
}


def emoji_names() -> dict[str, str]:
    """Of every picture and flag. A modifier's name is empty."""
    characters = "".join(map(chr, [*range(_LAST_CODE_POINT_OF_PICTURES + 1), *range(0xE0020, 0xE0080)]))
    pictures = {
        picture: name.lower()
        for picture in re.findall(f"[{_PICTURES}]", characters)
        if (name := unicodedata.name(picture, ""))
    }
    flag_letters = {chr(_FIRST_FLAG_LETTER + index): letter for index, letter in enumerate(ascii_lowercase)}
    flags = {
        first + second: f"flag {flag_letters[first]}{flag_letters[second]}"
        for first, second in product(flag_letters, repeat=2)
    }
    modifiers = dict.fromkeys(re.findall(f"[{_MODIFIERS}]", characters), "")
    return pictures | _SINCE_UNICODE_15 | _RENAMED | flags | modifiers


class Replacement(NamedTuple):
    start: int
    end: int
    """In the new text."""
    emoji_start: int
    emoji_end: int
    """In the user's text."""


class NamedText(NamedTuple):
    """A text with names in the place of emoji."""

    text: str
    replacements: list[Replacement]

    def origin(self, start: int, end: int) -> tuple[int, int]:
        """The range of the user's text that a range of this one stands for. Any part of a name stands for its emoji."""
        if before := bisect_right(self.replacements, start, key=lambda replacement: replacement.start):
            last = self.replacements[before - 1]
            start = last.emoji_start if start < last.end else last.emoji_end + start - last.end
        if before := bisect_left(self.replacements, end, key=lambda replacement: replacement.start):
            last = self.replacements[before - 1]
            end = last.emoji_end + max(0, end - last.end)
        return start, end


def with_names(text: str, names: Mapping[str, str]) -> NamedText:
    """Emoji that are not in `names` stay."""
    if not names or text.isascii():
        return NamedText(text, [])
    pieces: list[str] = []
    replacements: list[Replacement] = []
    copied = length = 0
    for match in SEQUENCE.finditer(text):
        if len(replacements) == MOST_NAMED:
            break
        name = _name(match, names)
        if name is None:
            continue
        start = length + match.start() - copied
        length = start + len(name)
        pieces += [text[copied : match.start()], name]
        replacements.append(Replacement(start, length, *match.span()))
        copied = match.end()
    return NamedText("".join(pieces) + text[copied:], replacements)


def _name(match: re.Match[str], names: Mapping[str, str]) -> str | None:
    """With spaces that part it from the words that it touches."""
    parts = [match[0]] if match[0] in names else list(match[0].replace(_JOINER, ""))
    if not any(part in names for part in parts):
        return None
    name = " ".join(filter(None, (names.get(part, part) for part in parts)))
    before = match.string[max(0, match.start() - 1) : match.start()]
    after = match.string[match.end() : match.end() + 1]
    return name and " " * bool(before.strip()) + name + " " * after.isalnum()
