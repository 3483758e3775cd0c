"""What fastai does to a text before it splits it, in versions 1 and 2.

A model knows text only in this form, so the order of the rules matters, and their oddities are kept.
"""

import html
import re
from collections.abc import Callable, Sequence
from typing import Literal

from branchfit.text.traced import Parts, Rule, StandIn, TracedText, kept, substitute

Version = Literal["v1", "v2"]
Rules = Sequence[Callable[[TracedText], TracedText]]

MARKERS = ("xxunk", "xxpad", "xxbos", "xxeos", "xxfld", "xxrep", "xxwrep", "xxup", "xxmaj")


def version_of(vocabulary: Sequence[str]) -> Version | None:
    """Each version opens its vocabulary with the markers, in an order of its own."""
    opening = [piece.removeprefix("▁") for piece in vocabulary[: 2 * len(MARKERS)]]
    if not {"xxbos", "xxmaj", "xxrep"} <= set(opening):
        return None
    return "v1" if opening.index("xxmaj") < opening.index("xxrep") else "v2"


def v1_case_markers(word: str) -> list[str]:
    """Version 1 marks case in any script, and word by word."""
    markers = []
    if len(word) > 1 and word.isupper():
        markers, word = ["xxup"], word.lower()
    # Both can apply, since some capitals have no lower case.
    return [*markers, "xxmaj"] if word[:1].isupper() and word[1:].islower() else markers


def _mark_v1_case(match: re.Match[str]) -> Parts:
    return [*(f"{marker} " for marker in v1_case_markers(match[0])), kept(match)]


def _mark_v2_case(match: re.Match[str]) -> Parts:
    """Version 2 knows the case of ASCII letters alone."""
    rest = match[0][1:]
    marker = "xxup " if not re.search("[a-z]", rest) else "" if re.search("[A-Z]", rest) else "xxmaj "
    return [marker, kept(match)]


def _counted(marker: str, count: int, match: re.Match[str]) -> Parts:
    """The count stands for the earlier copies, so that all of the text belongs to some token."""
    return [f" {marker} ", StandIn(str(count), match.start("unit"), match.start("last")), " ", kept(match, "last"), " "]


def _character_runs(shortest: int) -> Rule:
    pattern = rf"(?P<unit>\S)(?P=unit){{{shortest - 2},}}(?P<last>(?P=unit))"
    return Rule(pattern, lambda match: _counted("xxrep", len(match[0]), match))


def _count_v1_words(match: re.Match[str]) -> Parts:
    # Counted by spaces, so "ha-ha-ha-ha-" has a count of 2.
    return _counted("xxwrep", 1 + len(match[0][len(match["unit"]) :].split()), match)


def _count_v2_words(match: re.Match[str]) -> Parts:
    count = len(match.string[match.start("unit") : match.end("last")].split())
    return [*_counted("xxwrep", count, match), kept(match, "next")]


def _spaced(characters: str) -> Rule:
    return Rule(f"[{re.escape(characters)}]", lambda match: [" ", kept(match), " "])


def _literals(*pairs: tuple[str, str]) -> list[Rule]:
    return [substitute(re.escape(old), new) for old, new in pairs]


def _lower(source: TracedText) -> TracedText:
    # The one letter whose lower case is longer.
    text, origins = _DOTTED_I(source)
    return TracedText(text.lower(), origins)


_DOTTED_I = substitute("İ", "İ".lower())
_OPEN = Rule(r"\A", lambda _: ["xxbos "])
_ONE_SPACE = substitute("  +", " ")
_TRIM = substitute(r"\A\s+|(?<!\s)\s+\Z", "")
_ENTITIES = Rule(r"&#?\w{1,32};?", lambda match: [StandIn(html.unescape(match[0]), *match.span())])
# Broken entities, escapes, and WikiText's placeholders.
_DEBRIS = _literals(
    *(("#39;", "'"), ("amp;", "&"), ("#146;", "'"), ("nbsp;", " "), ("#36;", "$"), ("\\n", "\n"), ("quot;", "'")),
    *(("<br />", "\n"), ('\\"', '"'), ("<unk>", "xxunk"), (" @.@ ", "."), (" @-@ ", "-")),
)

_V1: Rules = [
    *_DEBRIS,
    substitute(" @,@ ", ","),
    _spaced("\\"),
    _ENTITIES,
    _ONE_SPACE,
    _character_runs(4),
    Rule(r"\b(?P<unit>\w+\W+)(?P=unit){2,}(?P<last>(?P=unit))", _count_v1_words),
    _spaced("/#\n"),
    _ONE_SPACE,
]
_V2: Rules = [
    *_DEBRIS,
    Rule(r"\.\.\.", lambda match: [" ", StandIn("…", *match.span())]),
    _ENTITIES,
    _character_runs(3),
    Rule(r"(?:\A|\s)(?P<unit>\w+)(?:\s+(?P=unit))+\s+(?P<last>(?P=unit))(?P<next>\W|\Z)", _count_v2_words),
    _spaced("/#\\"),
    _ONE_SPACE,
    Rule(r"(?<!\S)[A-Z]\S+", _mark_v2_case),
    _lower,
    _TRIM,
    _OPEN,
]

# Not one of fastai's. spaCy's time grows with the square of a run of punctuation.
_CUT_LONG_RUNS = Rule(r"\S{500}(?=\S)", lambda match: [kept(match), " "])

# With words, version 1 marks case after spaCy has split the text.
WORD_RULES: dict[Version, Rules] = {"v1": [_OPEN, *_V1, _CUT_LONG_RUNS], "v2": [*_V2, _CUT_LONG_RUNS]}
SENTENCEPIECE_RULES: dict[Version, Rules] = {
    "v1": [
        _OPEN,
        substitute(r"(?<! ) +\Z", ""),
        *_V1,
        Rule(r"\S+", _mark_v1_case),
        _lower,
        _TRIM,
        substitute(r"\s+", " "),
    ],
    "v2": _V2,
}
