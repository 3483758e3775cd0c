"""What every tokenizer offers."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cached_property
from string import ascii_letters
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from .scripts import known_scripts

Document = tuple[str, ...]
"""One text, as its fields. Most have one."""

Ids = NDArray[np.int32]


class Span(NamedTuple):
    """Where a token stands in its field, in characters. A marker stands nowhere."""

    field: int
    start: int | None = None
    end: int | None = None


class BaseTokenizer(ABC):
    @property
    @abstractmethod
    def vocabulary(self) -> list[str]:
        """The vocabulary, by id."""

    @property
    @abstractmethod
    def unknown_ids(self) -> frozenset[int]:
        """Those that stand for text which the vocabulary lacks."""

    @cached_property
    def scripts(self) -> frozenset[str]:
        """The writing systems in which the vocabulary has more than an alphabet."""
        return known_scripts(token for index, token in enumerate(self.vocabulary) if index not in self.unknown_ids)

    @cached_property
    def spells_english(self) -> bool:
        """Whether any word in ASCII has tokens. That is not so in a vocabulary of whole words."""
        return self.unknown_ids.isdisjoint(self.encode([(ascii_letters,)])[0].tolist())

    @abstractmethod
    def encode(self, documents: Sequence[Document]) -> list[Ids]:
        """Ids for each document. None is empty: each opens with a marker."""

    @abstractmethod
    def spans(self, document: Document) -> list[Span]:
        """One span for each id that `encode` gives."""
