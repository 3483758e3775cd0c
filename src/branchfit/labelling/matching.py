"""Texts as a search compares them. `page/typing.js` folds the names of classes in the same way."""

import re
import unicodedata

# Marks that people leave out when they type: accents, Hebrew points, Arabic vowels and stretching, and invisible ones.
# The vowel signs of other scripts are no such marks.
_OPTIONAL_MARKS = re.compile(
    r"[\u00ad\u0300-\u036f\u0591-\u05bd\u05bf\u05c1\u05c2\u05c7\u0610-\u061a\u061c\u0640\u064b-\u065f\u0670"
    r"\u06d6-\u06ed\u200b-\u200f\u202a-\u202e\u2066-\u2069]"
)
# Arabic letters that are typed for each other: alef wasla, alef maksura, teh marbuta, and the Persian yeh and keheh.
_USUAL_LETTERS = str.maketrans("\u0671\u0649\u0629\u06cc\u06a9", "\u0627\u064a\u0647\u064a\u0643")
_OTHER_DIGIT = re.compile(r"[^\D0-9]")


def folded(text: str) -> str:
    """Without case, optional marks, and the differences between forms of one letter or digit."""
    if text.isascii():
        return text.lower()
    bare = _OPTIONAL_MARKS.sub("", unicodedata.normalize("NFKD", text).casefold()).translate(_USUAL_LETTERS)
    return unicodedata.normalize("NFC", _OTHER_DIGIT.sub(lambda digit: str(int(digit[0])), bare))
