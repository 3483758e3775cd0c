"""The tokenizers of models imported from fastai: its rules, then spaCy's words or SentencePiece's pieces."""

import hashlib
import json
from abc import abstractmethod
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from itertools import accumulate
from pathlib import Path
from typing import Any, Self

import numpy as np
from sentencepiece import SentencePieceProcessor

from branchfit.errors import BranchFitError
from branchfit.extras import require
from branchfit.files import digest
from branchfit.text.fastai_rules import MARKERS, SENTENCEPIECE_RULES, WORD_RULES, Rules, Version, v1_case_markers
from branchfit.text.refittable import Refittable
from branchfit.text.tokenizer import Document, Ids, Span, Tokenizer
from branchfit.text.traced import Origin, TracedText

_SETTINGS, _MODEL = "tokenizer.json", "tokenizer.model"
_UNKNOWN = 0
_MOST_STRINGS = 1_000_000

Token = tuple[str, int, int]
"""A piece, and its range in the rewritten text."""


class FastaiTokenizer(Tokenizer):
    def __init__(self, vocabulary: Sequence[str], version: Version, rules: Rules) -> None:
        self._vocabulary, self.version, self._rules = list(vocabulary), version, rules
        self._ids = {piece: index for index, piece in enumerate(vocabulary)}

    @abstractmethod
    def _split(self, text: str) -> Iterator[Token]: ...

    def _settings(self) -> dict[str, Any]:
        return {"version": self.version, "pieces": self._vocabulary}

    @cached_property
    def fingerprint(self) -> str:
        return digest(self.kind, self._settings())

    @property
    def vocabulary(self) -> list[str]:
        return list(self._vocabulary)

    @property
    def unknown_ids(self) -> frozenset[int]:
        return frozenset([_UNKNOWN])

    def tokens(self, document: Document) -> list[str]:
        """The document's tokens, known to the vocabulary or not."""
        text = "".join(opening + field for opening, field in zip(_openings(document), document, strict=True))
        return [piece for piece, _, _ in self._split(self._rewrite(TracedText(text, None)).text)]

    def encode(self, documents: Sequence[Document]) -> list[Ids]:
        return [np.array([self._ids.get(piece, _UNKNOWN) for piece in self.tokens(doc)], np.int32) for doc in documents]

    def spans(self, document: Document) -> list[Span]:
        # Positions run through all the fields, with a gap after each so that its end is not the next one's start.
        bases = [0, *accumulate(len(field) + 1 for field in document[:-1])]
        text, origins = self._rewrite(_joined(document, bases))
        assert origins is not None
        spans, done = [], 0
        for _, first, last in self._split(text):
            start = max(done, origins[first][0])
            field = bisect_right(bases, start) - 1
            base = bases[field]
            done = max(start, min(origins[last - 1][1], base + len(document[field]))) if last > first else start
            spans.append(Span(field, start - base, done - base) if done > start else Span(field, None, None))
        return spans

    def _rewrite(self, text: TracedText) -> TracedText:
        for rule in self._rules:
            text = rule(text)
        return text

    def save(self, folder: Path) -> None:
        (folder / _SETTINGS).write_text(json.dumps(self._settings()), encoding="ascii")


def _openings(document: Document) -> list[str]:
    if len(document) == 1:
        return [""]
    return [f"{' ' if index else ''}xxfld {index + 1} " for index in range(len(document))]


def _joined(document: Document, bases: list[int]) -> TracedText:
    text = ""
    origins: list[Origin] = []
    for opening, field, base in zip(_openings(document), document, bases, strict=True):
        text += opening + field
        origins += [(base, base)] * len(opening) + [(at, at + 1) for at in range(base, base + len(field))]
    return TracedText(text, origins)


class FastaiWords(FastaiTokenizer, Refittable):
    kind = "fastai_words"

    def __init__(self, vocabulary: Sequence[str], version: Version, language: str) -> None:
        super().__init__(vocabulary, version, WORD_RULES[version])
        self.language = language
        self._spacy = _spacy_tokenizer(language)

    def _settings(self) -> dict[str, Any]:
        return super()._settings() | {"language": self.language}

    def _split(self, text: str) -> Iterator[Token]:
        # spaCy keeps every word that it has seen, which a service cannot afford.
        if len(self._spacy.vocab.strings) > _MOST_STRINGS:
            self._spacy = _spacy_tokenizer(self.language)
        for token in self._spacy(text):
            word, start = token.text, token.idx
            if self.version == "v1":
                yield from ((marker, start, start) for marker in v1_case_markers(word))
            yield word.lower() if self.version == "v1" else word.replace(" ", "▁"), start, start + len(word)

    def refit(self, documents: Iterable[Document], vocab_size: int) -> Self:
        """The documents' words come first, and the present ones fill what room is left."""
        counts = Counter(word for document in documents for word in self.tokens(document))
        # One occurrence is too little to learn a new word from.
        used = [word for word, count in counts.most_common() if count > 1 or word in self._ids]
        vocabulary = dict.fromkeys([self._vocabulary[_UNKNOWN], *MARKERS, *used, *self._vocabulary])
        return type(self)(list(vocabulary)[:vocab_size], self.version, self.language)

    @classmethod
    def load(cls, folder: Path) -> Self:
        return cls(**_read_settings(folder))


def _spacy_tokenizer(language: str) -> Any:
    spacy = require("spacy", "fastai")
    unknown = BranchFitError(f"spaCy has no language {language!r}: give --language a code such as en, de or pl")
    # spaCy imports the module of this name, and a saved model must not choose one freely.
    if not (language.isalpha() and len(language) <= 3):
        raise unknown
    try:
        spacy.util.get_lang_class(language)
    except ImportError:
        raise unknown from None
    try:
        tokenizer = spacy.blank(language).tokenizer
    except ImportError as error:
        raise BranchFitError(" ".join(str(error).split())) from None
    if not hasattr(tokenizer, "add_special_case"):
        raise BranchFitError(f"fastai cannot use spaCy's {language!r} tokenizer: give the --language it trained with")
    for marker in MARKERS:
        tokenizer.add_special_case(marker, [{"ORTH": marker}])
    return tokenizer


class FastaiSentencePiece(FastaiTokenizer):
    """Ids come from the model's own list, whose order need not be SentencePiece's."""

    kind = "fastai_sentencepiece"

    def __init__(self, vocabulary: Sequence[str], version: Version, model: bytes) -> None:
        super().__init__(vocabulary, version, SENTENCEPIECE_RULES[version])
        self._model = model
        self._processor = SentencePieceProcessor(model_proto=model)

    @cached_property
    def fingerprint(self) -> str:
        return digest(self.kind, self._settings(), hashlib.sha256(self._model).hexdigest())

    def _split(self, text: str) -> Iterator[Token]:
        encoded = self._processor.encode(text, return_type="offset_mapping")
        # Version 1 reads an unknown character as <unk>. Version 2 looks the character up, and may have it.
        pieces = self._processor.id_to_piece(encoded["ids"]) if self.version == "v1" else encoded["pieces"]
        for piece, (start, end) in zip(pieces, encoded["offsets"], strict=True):
            # Without the space before it, a marker has no place in the user's text.
            yield piece, min(end - len(text[start:end].lstrip()), len(text) - 1), end

    def save(self, folder: Path) -> None:
        super().save(folder)
        (folder / _MODEL).write_bytes(self._model)

    @classmethod
    def load(cls, folder: Path) -> Self:
        return cls(**_read_settings(folder), model=(folder / _MODEL).read_bytes())


def _read_settings(folder: Path) -> dict[str, Any]:
    settings = dict(json.loads((folder / _SETTINGS).read_bytes()))
    return {"vocabulary": settings.pop("pieces"), **settings}
