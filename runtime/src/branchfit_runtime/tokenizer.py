"""From a document to the ids and offsets that `branchfit.text` gives. Each kind imports only its own library."""

import json
from collections.abc import Callable
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from .emoji import NamedText, with_names
from .file import ExportedFile
from .texts import Document

Ids = NDArray[np.int64]

_BEGIN, _FIELD = 2, 3
_PASSAGE_CHARACTERS = 100_000


class Span(NamedTuple):
    """Where a token stands in its field, in characters. A marker stands nowhere."""

    field: int
    start: int | None = None
    end: int | None = None


class Tokenizer(Protocol):
    def encode(self, document: Document) -> Ids: ...

    def spans(self, document: Document) -> list[Span]: ...


class SentencePieceTokenizer:
    def __init__(self, file: ExportedFile) -> None:
        from sentencepiece import SentencePieceProcessor

        self._processor = SentencePieceProcessor(model_proto=file.attached("tokenizer.model"))

    def encode(self, document: Document) -> Ids:
        ids = []
        for index, field in enumerate(document):
            ids += [_FIELD if index else _BEGIN, *self._processor.encode(field)]
        return np.array(ids, np.int64)

    def spans(self, document: Document) -> list[Span]:
        spans = []
        for index, field in enumerate(document):
            offsets = self._processor.encode(field, return_type="offset_mapping")["offsets"]
            spans += [Span(index), *(Span(index, start, end) for start, end in offsets)]
        return spans


class HubTokenizer:
    def __init__(self, file: ExportedFile) -> None:
        import tokenizers

        self._frame = json.loads(file.attached("frame.json"))
        self._backend = tokenizers.Tokenizer.from_buffer(file.attached("tokenizer.json"))
        self._backend.no_truncation()
        self._backend.no_padding()
        # "[SEP]" in a user's text is text.
        self._backend.encode_special_tokens = True

    def encode(self, document: Document) -> Ids:
        frame, parts = self._frame, []
        for index, field in enumerate(self._prepared(document)):
            parts.append(np.array(frame["between" if index else "opening"], np.int64))
            for passage in _passages(field.text):
                ids = np.array(self._backend.encode(passage, add_special_tokens=False).ids, np.int64)
                # A unigram vocabulary lists its markers among its tokens, and would match them all the same.
                if frame["unknown"] is not None:
                    ids[np.isin(ids, frame["reserved"])] = frame["unknown"]
                parts.append(ids)
        ids = np.concatenate([*parts, np.array(frame["closing"], np.int64)])
        return ids if len(ids) else np.array(frame["blank"], np.int64)

    def spans(self, document: Document) -> list[Span]:
        spans = []
        for index, field in enumerate(self._prepared(document)):
            spans += [Span(index)] * len(self._frame["between" if index else "opening"])
            gap = 0 if index else len(self._frame["gap"])
            passed = reached = 0
            for passage in _passages(field.text):
                for start, end in self._backend.encode(passage, add_special_tokens=False).offsets:
                    start, end = field.origin(passed + start, passed + end)
                    # Where several tokens share a character or an emoji, the first takes it.
                    start = max(start - gap, reached)
                    reached = max(end - gap, start)
                    spans.append(Span(index, start, reached))
                passed += len(passage)
        spans += [Span(len(document) - 1)] * len(self._frame["closing"])
        return spans or [Span(0)] * len(self._frame["blank"])

    def _prepared(self, document: Document) -> list[NamedText]:
        names = self._frame.get("emoji", {})
        return [with_names(text, names) for text in (self._frame["gap"] + document[0], *document[1:])]


def _passages(text: str) -> list[str]:
    """The library takes some hundred bytes for each character that it is given at once. Cut where BranchFiT does."""
    passages, start = [], 0
    while len(text) - start > _PASSAGE_CHARACTERS:
        space = text.rfind(" ", start + 1, start + _PASSAGE_CHARACTERS)
        end = space if space > 0 else start + _PASSAGE_CHARACTERS
        passages.append(text[start:end])
        start = end
    return [*passages, text[start:]]


TOKENIZERS: dict[str, Callable[[ExportedFile], Tokenizer]] = {
    "sentencepiece": SentencePieceTokenizer,
    "hub": HubTokenizer,
}
