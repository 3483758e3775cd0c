"""Emoji as their Unicode names, for a vocabulary in which they would all be one unknown token."""

import re
import unicodedata
from itertools import product
from string import ascii_lowercase

from branchfit.runtime.emoji import MODIFIERS, PICTURES

_FIRST_FLAG_LETTER = 0x1F1E6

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
    spelled = {picture: unicodedata.name(picture, "") for picture in _characters(PICTURES)}
    pictures = {picture: name.lower() for picture, name in spelled.items() if name}
    flag_letters = {chr(_FIRST_FLAG_LETTER + index): letter for index, letter in enumerate(ascii_lowercase)}
    flags = {
        first + second: f"flag {flag_letters[first]}{flag_letters[second]}"
        for first, second in product(flag_letters, repeat=2)
    }
    modifiers = dict.fromkeys(_characters(MODIFIERS), "")
    return pictures | _SINCE_UNICODE_15 | _RENAMED | flags | modifiers


def _characters(ranges: str) -> list[str]:
    """Those of a regular expression's class, such as `a-cx`, in Unicode's order."""
    bounds = sorted(re.findall("(.)(?:-(.))?", ranges))
    return [chr(point) for first, last in bounds for point in range(ord(first), ord(last or first) + 1)]
