"""Which texts an encoder cannot read: much of them is unknown to its vocabulary, or in a script that it only spells."""

import unicodedata
from collections import Counter
from collections.abc import Sequence
from functools import cache
from itertools import zip_longest

from .scripts import LATIN, script_of
from .tokenizer import BaseTokenizer, Document, Ids

UNREAD_SHARE = 1 / 3
"""Of a text's letters and pictures."""

# Of each field. It bounds the cost of a long text.
_CHARACTERS_JUDGED = 2000
_SCRIPT_NAMES = {"CJK": "Chinese characters", "HIRAGANA": "Japanese kana", "": "emoji or symbols"}


def why_unread(tokenizer: BaseTokenizer, document: Document, ids: Ids | None = None) -> str | None:
    """None if the encoder reads the document, or else a sentence for users that says what it cannot read.

    Give the document's `ids` if they are at hand, so that it is not tokenised again.
    """
    if tokenizer.spells_english and all(map(str.isascii, document)):
        return None
    judged = tuple(field[:_CHARACTERS_JUDGED] for field in document)
    has_unknown = ids is None or not tokenizer.unknown_ids.isdisjoint(ids.tolist())
    unknown = _unknown_characters(tokenizer, judged, ids if judged == document else None) if has_unknown else Counter()
    total = 0
    unread: Counter[str] = Counter()
    for character, count in Counter("".join(judged)).items():
        weight = weight_of(character)
        script = script_of(character)
        total += weight * count
        unread[script] += weight * (count if _is_spelled_out(tokenizer, script) else unknown[character])
    if not total or unread.total() < UNREAD_SHARE * total:
        return None
    [(script, _)] = unread.most_common(1)
    what = _SCRIPT_NAMES.get(script, f"words in {script.title()} script")
    return f"The encoder cannot read this text's {what}, so the prediction is a guess."


def are_unread(tokenizer: BaseTokenizer, documents: Sequence[Document], encoded: Sequence[Ids] = ()) -> list[bool]:
    """`encoded` holds the documents' ids, if they are at hand."""
    return [why_unread(tokenizer, document, ids) is not None for document, ids in zip_longest(documents, encoded)]


def unread_warning(unread: int, texts: int) -> str:
    return (
        f"the encoder cannot read {unread:,} of {texts:,} texts, so their predictions are guesses: "
        "use `branchfit fit` on labelled rows that include such texts, for an encoder that reads them"
    )


@cache
def weight_of(character: str) -> int:
    """Its bytes in UTF-8, as a Chinese character says more than a Latin letter. Digits and punctuation have none."""
    # An emoji that is newer than Python is unassigned.
    is_picture = unicodedata.category(character) in ("So", "Cn")
    return len(character.encode()) if character.isalpha() or is_picture else 0


def _unknown_characters(tokenizer: BaseTokenizer, document: Document, ids: Ids | None) -> Counter[str]:
    """How often each character became an unknown token."""
    tokens = (tokenizer.encode([document])[0] if ids is None else ids).tolist()
    if tokenizer.unknown_ids.isdisjoint(tokens):
        return Counter()
    places = {
        (span.field, place)
        for token, span in zip(tokens, tokenizer.spans(document), strict=True)
        if token in tokenizer.unknown_ids
        for place in range(span.start or 0, span.end or 0)
    }
    return Counter(document[field][place] for field, place in places)


def _is_spelled_out(tokenizer: BaseTokenizer, script: str) -> bool:
    # Asked in this order, since a large vocabulary takes a moment to go through.
    if not script or (script == LATIN and tokenizer.spells_english):
        return False
    return script not in tokenizer.scripts
