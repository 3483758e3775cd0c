"""Cased SentencePiece with a byte fallback, so that no text is unknown to it."""

import hashlib
import io
import random
import re
from collections.abc import Iterable, Iterator
from functools import cached_property
from pathlib import Path
from typing import Self

import numpy as np
from sentencepiece import SentencePieceTrainer

from branchfit.errors import BranchFitError
from branchfit.runtime.sentencepiece_tokenizer import BEGIN_ID, FIELD_ID, MODEL_FILE, BaseSentencePieceTokenizer
from branchfit.text.tokenizer import Tokenizer

_RESERVED_PIECES = 261  # pad, unk, begin, field, newline and 256 bytes
# The trainer drops rows over 4,192 bytes, and a character takes up to four.
_PASSAGE = re.compile(r"\S[^\n]{0,998}(?=\s|$)|\S[^\n]{0,998}")


class SentencePieceTokenizer(BaseSentencePieceTokenizer, Tokenizer):
    kind = "sentencepiece"

    @property
    def field_marker(self) -> int:
        return FIELD_ID

    @classmethod
    def train(cls, texts: Iterable[str], vocab_size: int, sample_characters: int) -> Self:
        """`vocab_size` is a ceiling: a small corpus gets the pieces that it can support."""
        sample = sample_passages(texts, sample_characters)
        if not sample:
            raise BranchFitError("the training text is blank: check data.train and data.text")
        model = io.BytesIO()
        SentencePieceTrainer.train(
            sentence_iterator=iter(sample),
            model_writer=model,
            vocab_size=vocab_size,
            hard_vocab_limit=False,
            byte_fallback=True,
            character_coverage=_coverage(sample, vocab_size),
            # The default rule would erase line breaks.
            normalization_rule_name="nfkc",
            user_defined_symbols=["\n"],
            control_symbols=["<field>"],
            pad_id=0,
            unk_id=1,
            bos_id=BEGIN_ID,
            eos_id=-1,
            # The pieces depend on the number of threads, so it must not follow the machine.
            num_threads=8,
            minloglevel=2,
        )
        return cls(model.getvalue())

    @cached_property
    def fingerprint(self) -> str:
        return hashlib.sha256(self._model).hexdigest()

    def save(self, folder: Path) -> None:
        (folder / MODEL_FILE).write_bytes(self._model)

    @classmethod
    def load(cls, folder: Path) -> Self:
        return cls((folder / MODEL_FILE).read_bytes())


def sample_passages(texts: Iterable[str], characters: int) -> list[str]:
    """A uniform, repeatable sample of about `characters`, in one pass and bounded memory."""
    draw = random.Random(0).random
    kept: list[tuple[float, str]] = []
    cutoff, size = 1.0, 0
    for passage in _passages(texts):
        if (ticket := draw()) < cutoff:
            kept.append((ticket, passage))
            size += len(passage)
            if size > characters and len(kept) > 1:
                cutoff *= 0.9
                kept = [item for item in kept if item[0] < cutoff] or [min(kept)]
                size = sum(len(text) for _, text in kept)
    # Long repeats make the trainer's suffix array quadratic.
    return list(dict.fromkeys(text for _, text in sorted(kept)))


def _passages(texts: Iterable[str]) -> Iterator[str]:
    for text in texts:
        yield from _PASSAGE.findall(text)


def _coverage(sample: list[str], vocab_size: int) -> float:
    """The share of characters that get a piece. The trainer fails if they outnumber the vocabulary."""
    codes = np.frombuffer("".join(sample).encode("utf-32-le"), np.uint32)
    counts = np.sort(np.bincount(codes))[::-1]
    room = (vocab_size - _RESERVED_PIECES) * 3 // 4
    share = float(counts[:room].sum() / len(codes))
    if share < 0.98:
        needed = int(np.searchsorted(counts.cumsum(), 0.99 * len(codes))) * 2 + _RESERVED_PIECES
        raise BranchFitError(f"this text's alphabet needs a larger vocabulary: set tokenizer.vocab_size={needed}")
    return min(share, 0.9998)
