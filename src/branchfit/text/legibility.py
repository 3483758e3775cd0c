"""Which texts an encoder cannot read: much of them is unknown to its vocabulary, or in a script that it only spells."""

import unicodedata
from collections import Counter
from collections.abc import Sequence
from functools import cache

from branchfit.text.scripts import LATIN, script_of
from branchfit.text.tokenizer import Document, Tokenizer

UNREAD_SHARE = 1 / 3
"""Of a text's letters and pictures."""

# Of each field. It bounds the cost of a long text.
_CHARACTERS_JUDGED = 2000
_SCRIPT_NAMES = {"CJK": "Chinese characters", "HIRAGANA": "Japanese kana", "": "emoji or symbols"}


def why_unread(tokenizer: Tokenizer, document: Document) -> str | None:
    """None if the encoder reads the document, or else a sentence for users that says what it cannot read."""
    if tokenizer.spells_english and all(map(str.isascii, document)):
        return None
    document = tuple(field[:_CHARACTERS_JUDGED] for field in document)
    unknown = Counter(document[field][place] for field, place in _unknown_places(tokenizer, document))
    total = 0
    unread: Counter[str] = Counter()
    for character, count in Counter("".join(document)).items():
        weight = weight_of(character)
        script = script_of(character)
        total += weight * count
        unread[script] += weight * (count if _is_spelled_out(tokenizer, script) else unknown[character])
    if not total or unread.total() < UNREAD_SHARE * total:
        return None
    [(script, _)] = unread.most_common(1)
    what = _SCRIPT_NAMES.get(script, f"words in {script.title()} script")
    return f"The encoder cannot read this text's {what}, so the prediction is a guess."


def are_unread(tokenizer: Tokenizer, documents: Sequence[Document]) -> list[bool]:
    return [why_unread(tokenizer, document) is not None for document in documents]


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


def _unknown_places(tokenizer: Tokenizer, document: Document) -> set[tuple[int, int]]:
    """The field and position of each character that became an unknown token."""
    ids = tokenizer.encode([document])[0].tolist()
    if tokenizer.unknown_ids.isdisjoint(ids):
        return set()
    return {
        (span.field, place)
        for token, span in zip(ids, tokenizer.spans(document), strict=True)
        if token in tokenizer.unknown_ids
        for place in range(span.start or 0, span.end or 0)
    }


def _is_spelled_out(tokenizer: Tokenizer, script: str) -> bool:
    # Asked in this order, since a large vocabulary takes a moment to go through.
    if not script or (script == LATIN and tokenizer.spells_english):
        return False
    return script not in tokenizer.scripts
