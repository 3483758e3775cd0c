"""Ids and offsets from a SentencePiece model, with a marker before each field."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from .tokenizer import BaseTokenizer, Document, Ids, Span

MODEL_FILE = "tokenizer.model"

BEGIN_ID = 2
"""The marker before a text's first field."""

FIELD_ID = 3
"""The marker before each later field."""


class BaseSentencePieceTokenizer(BaseTokenizer):
    def __init__(self, model: bytes) -> None:
        # Imported here, so that a model loads only its own tokenizer's library.
        from sentencepiece import SentencePieceProcessor

        self._model = model
        self._processor = SentencePieceProcessor(model_proto=model)

    @property
    def vocabulary(self) -> list[str]:
        return list(self._processor.id_to_piece(list(range(self._processor.get_piece_size()))))

    @cached_property
    def unknown_ids(self) -> frozenset[int]:
        """A character that was too rare for a piece falls into bytes."""
        ids = range(self._processor.get_piece_size())
        return frozenset(filter(self._processor.is_byte, ids)) | {self._processor.unk_id()}

    def encode(self, documents: Sequence[Document]) -> list[Ids]:
        if not documents:
            return []
        texts = [field for document in documents for field in document]
        fields = iter(self._processor.encode(texts, return_type="numpy"))
        encoded = []
        for document in documents:
            parts = []
            for index in range(len(document)):
                parts += [[FIELD_ID if index else BEGIN_ID], next(fields)]
            encoded.append(np.concatenate(parts, dtype=np.int32))
        return encoded

    def spans(self, document: Document) -> list[Span]:
        spans = []
        for index, field in enumerate(document):
            offsets = self._processor.encode(field, return_type="offset_mapping")["offsets"]
            spans.append(Span(index))
            spans += [Span(index, start, end) for start, end in offsets]
        return spans
