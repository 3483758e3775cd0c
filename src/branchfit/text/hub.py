"""A hub model's tokenizer, with the markers and the prefix that the model expects around a text."""

import copy
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import accumulate, groupby, islice
from pathlib import Path
from typing import Self

import numpy as np
import tokenizers
from pydantic import Field

from branchfit.files import digest
from branchfit.runtime.emoji import NamedText, with_names
from branchfit.spec import Spec
from branchfit.text.emoji import emoji_names
from branchfit.text.scripts import known_scripts
from branchfit.text.tokenizer import Document, Ids, Span, Tokenizer

_RULES, _FRAME = "tokenizer.json", "frame.json"
# The library takes some hundred bytes for each character that it is given at once.
_PASSAGE_CHARACTERS, _CHARACTERS_A_CALL = 100_000, 500_000


class Frame(Spec):
    """What stands around a text's own tokens."""

    opening: tuple[int, ...]
    """With the prefix."""
    gap: str
    """The spaces that end the prefix. Many tokenizers make them part of the next word."""
    between: tuple[int, ...]
    closing: tuple[int, ...]
    reserved: tuple[int, ...]
    unknown: int | None
    # Left out when empty, so that a hub model that is fetched again has the same files, and fits its old heads.
    emoji: dict[str, str] = Field({}, exclude_if=lambda names: not names)
    """The names that stand in for the emoji which the vocabulary lacks."""
    blank: tuple[int, ...] = Field((), exclude_if=lambda ids: not ids)
    """What stands for a text of no tokens, where no marker stands around it."""


class HubTokenizer(Tokenizer):
    kind = "hub"

    def __init__(self, rules: str, frame: Frame) -> None:
        self._rules, self.frame = rules, frame
        self._backend = tokenizers.Tokenizer.from_str(rules)
        self._backend.no_truncation()
        self._backend.no_padding()
        # "[SEP]" in a user's text is text.
        self._backend.encode_special_tokens = True

    @cached_property
    def fingerprint(self) -> str:
        return digest(self._rules, self.frame.model_dump(exclude={"emoji"}))

    @property
    def vocabulary(self) -> list[str]:
        by_id = {index: token for token, index in self._backend.get_vocab().items()}
        return [by_id.get(index, "") for index in range(max(by_id) + 1)]

    @cached_property
    def unknown_ids(self) -> frozenset[int]:
        return frozenset(() if self.frame.unknown is None else [self.frame.unknown])

    @cached_property
    def scripts(self) -> frozenset[str]:
        # A vocabulary of bytes writes every script in Latin letters.
        return known_scripts(self._backend.decode([index]) for index in range(self._backend.get_vocab_size()))

    @property
    def names_emoji(self) -> bool:
        return bool(self.frame.emoji)

    def with_emoji_names(self) -> Self:
        if self.names_emoji:
            return self
        names = emoji_names()
        encoded = zip(names, self._encoded(list(names)), strict=True)
        lacking = {emoji: names[emoji] for emoji, ids in encoded if self.frame.unknown in ids.tolist()}
        naming = copy.copy(self)
        naming.frame = self.frame.model_copy(update={"emoji": lacking})
        return naming

    def encode(self, documents: Sequence[Document]) -> list[Ids]:
        passages = [[_passages(field.text) for field in self._prepared(document)] for document in documents]
        frame, found = self.frame, self._encoded([own for fields in passages for field in fields for own in field])
        encoded = []
        for fields in passages:
            parts: list[Sequence[int] | Ids] = []
            for index, field in enumerate(fields):
                parts += [frame.between if index else frame.opening, *islice(found, len(field))]
            ids = np.concatenate([np.asarray(part, np.int32) for part in (*parts, frame.closing)])
            encoded.append(ids if len(ids) else np.array(frame.blank, np.int32))
        return encoded

    def _encoded(self, texts: list[str]) -> Iterator[Ids]:
        # A unigram vocabulary lists its markers among its tokens, and would match them all the same.
        unknown = self.frame.unknown
        reserved = frozenset(() if unknown is None else self.frame.reserved)
        ends = [end // _CHARACTERS_A_CALL for end in accumulate(map(len, texts))]
        for _, places in groupby(range(len(texts)), ends.__getitem__):
            for own in self._backend.encode_batch_fast([texts[at] for at in places], add_special_tokens=False):
                yield np.array([unknown if token in reserved else token for token in own.ids], np.int32)

    def spans(self, document: Document) -> list[Span]:
        spans = []
        for index, field in enumerate(self._prepared(document)):
            spans += [Span(index, None, None)] * len(self.frame.between if index else self.frame.opening)
            gap = 0 if index else len(self.frame.gap)
            passed = reached = 0
            for passage in _passages(field.text):
                for start, end in self._backend.encode(passage, add_special_tokens=False).offsets:
                    start, end = field.origin(passed + start, passed + end)
                    # Where several tokens share a character or an emoji, the first takes it.
                    start = max(start - gap, reached)
                    reached = max(end - gap, start)
                    spans.append(Span(index, start, reached))
                passed += len(passage)
        spans += [Span(len(document) - 1, None, None)] * len(self.frame.closing)
        return spans or [Span(0, None, None)] * len(self.frame.blank)

    def _prepared(self, document: Document) -> list[NamedText]:
        return [with_names(text, self.frame.emoji) for text in (self.frame.gap + document[0], *document[1:])]

    def save(self, folder: Path) -> None:
        (folder / _RULES).write_bytes(self._rules.encode())
        (folder / _FRAME).write_bytes(self.frame.model_dump_json().encode())

    @classmethod
    def load(cls, folder: Path) -> Self:
        return cls((folder / _RULES).read_bytes().decode(), Frame.model_validate_json((folder / _FRAME).read_bytes()))


def _passages(text: str) -> list[str]:
    """Cut before a space, where a token ends anyway, if there is one."""
    passages, start = [], 0
    while len(text) - start > _PASSAGE_CHARACTERS:
        space = text.rfind(" ", start + 1, start + _PASSAGE_CHARACTERS)
        end = space if space > 0 else start + _PASSAGE_CHARACTERS
        passages.append(text[start:end])
        start = end
    return [*passages, text[start:]]
