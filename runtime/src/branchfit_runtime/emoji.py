"""Put names in the place of emoji. The names are BranchFiT's, and come with an exported file."""

import re
from bisect import bisect_left, bisect_right
from collections.abc import Mapping
from typing import NamedTuple

PICTURES = (
    "\u203c\u2049\u231a\u231b\u2328\u23e9-\u23fa\u2600-\u27bf\u2b05-\u2b07\u2b1b\u2b1c\u2b50\u2b55"
    "\U0001f004\U0001f0cf\U0001f170-\U0001f19a\U0001f1e6-\U0001f1ff\U0001f300-\U0001f6ff\U0001f7e0-\U0001f7f0"
    "\U0001f90c-\U0001f9ff\U0001fa70-\U0001faff"
)
# Variation selectors, the keycap, skin tones and the tags of regional flags. They leave an emoji's meaning as it is.
MODIFIERS = "\ufe0e\ufe0f\u20e3\U0001f3fb-\U0001f3ff\U000e0020-\U000e007f"
_JOINER = "\u200d"

SEQUENCE = re.compile(
    f"[\U0001f1e6-\U0001f1ff]{{2}}|[{PICTURES}{MODIFIERS}](?:[{MODIFIERS}]|{_JOINER}[{PICTURES}]){{0,16}}"
)
"""What is drawn as one emoji."""

# A name is several tokens long, so a flood of emoji would otherwise multiply a text's cost.
MOST_NAMED = 1000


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
