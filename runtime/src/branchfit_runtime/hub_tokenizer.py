"""Ids and offsets from a hub model's tokenizer, with the markers and the prefix that it expects around a text."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import islice
from typing import Any, Self

import numpy as np

from .batches import packed_batches
from .emoji import NamedText, with_names
from .scripts import known_scripts
from .tokenizer import BaseTokenizer, Document, Ids, Span

RULES_FILE = "tokenizer.json"
FRAME_FILE = "frame.json"

# The library takes some hundred bytes for each character that it is given at once.
_PASSAGE_CHARACTERS = 100_000
_CHARACTERS_A_CALL = 500_000


@dataclass(frozen=True)
class Frame:
    """What stands around a text's own tokens."""

    opening: tuple[int, ...]
    """With the prefix."""
    gap: str
    """The spaces that end the prefix. Many tokenizers make them part of the next word."""
    between: tuple[int, ...]
    closing: tuple[int, ...]
    reserved: tuple[int, ...]
    unknown: int | None
    emoji: Mapping[str, str] = field(default_factory=dict)
    """The names that stand in for the emoji which the vocabulary lacks."""
    blank: tuple[int, ...] = ()
    """What stands for a text of no tokens, where no marker stands around it."""

    @classmethod
    def from_json(cls, content: bytes) -> Self:
        members: dict[str, Any] = json.loads(content)
        members |= {name: tuple(value) for name, value in members.items() if isinstance(value, list)}
        return cls(**members)


class BaseHubTokenizer(BaseTokenizer):
    def __init__(self, rules: str, frame: Frame) -> None:
        # Imported here, so that a model loads only its own tokenizer's library.
        import tokenizers

        self.frame = frame
        self._backend = tokenizers.Tokenizer.from_str(rules)
        self._backend.no_truncation()
        self._backend.no_padding()
        # "[SEP]" in a user's text is text.
        self._backend.encode_special_tokens = True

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

    def encode(self, documents: Sequence[Document]) -> list[Ids]:
        frame = self.frame
        passages = [[_passages(named.text) for named in self._named(document)] for document in documents]
        passage_ids = self._unframed([text for fields in passages for texts in fields for text in texts])
        encoded = []
        for fields in passages:
            ids: list[int] = []
            for index, texts in enumerate(fields):
                ids += frame.between if index else frame.opening
                for passage in islice(passage_ids, len(texts)):
                    ids += passage
            ids += frame.closing
            encoded.append(np.array(ids or frame.blank, np.int32))
        return encoded

    def spans(self, document: Document) -> list[Span]:
        spans = []
        for index, named in enumerate(self._named(document)):
            spans += [Span(index)] * len(self.frame.between if index else self.frame.opening)
            gap = 0 if index else len(self.frame.gap)
            passed = reached = 0
            for passage in _passages(named.text):
                for start, end in self._backend.encode(passage, add_special_tokens=False).offsets:
                    start, end = named.origin(passed + start, passed + end)
                    # Where several tokens share a character or an emoji, the first takes it.
                    start = max(start - gap, reached)
                    reached = max(end - gap, start)
                    spans.append(Span(index, start, reached))
                passed += len(passage)
        spans += [Span(len(document) - 1)] * len(self.frame.closing)
        return spans or [Span(0)] * len(self.frame.blank)

    def _unframed(self, texts: list[str]) -> Iterator[list[int]]:
        """Each text's own ids."""
        unknown = self.frame.unknown
        # A unigram vocabulary lists its markers among its tokens, and would match them all the same.
        replaced = {} if unknown is None else dict.fromkeys(self.frame.reserved, unknown)
        for batch in packed_batches(list(map(len, texts)), _CHARACTERS_A_CALL):
            for encoding in self._backend.encode_batch_fast([texts[at] for at in batch], add_special_tokens=False):
                yield [replaced.get(token, token) for token in encoding.ids]

    def _named(self, document: Document) -> list[NamedText]:
        return [with_names(text, self.frame.emoji) for text in (self.frame.gap + document[0], *document[1:])]


def _passages(text: str) -> list[str]:
    """Cut before a space, where a token ends anyway, if there is one."""
    passages = []
    start = 0
    while len(text) - start > _PASSAGE_CHARACTERS:
        space = text.rfind(" ", start + 1, start + _PASSAGE_CHARACTERS)
        end = space if space > 0 else start + _PASSAGE_CHARACTERS
        passages.append(text[start:end])
        start = end
    return [*passages, text[start:]]
