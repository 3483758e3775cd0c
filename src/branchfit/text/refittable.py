"""A tokenizer that makes its own successor, because a new SentencePiece would share no tokens with it."""

from abc import abstractmethod
from collections.abc import Iterable
from typing import Self

from branchfit.text.tokenizer import Document, Tokenizer


class Refittable(Tokenizer):
    @abstractmethod
    def refit(self, documents: Iterable[Document], vocab_size: int) -> Self:
        """The same splitting, with a vocabulary of at most `vocab_size` for these documents."""
