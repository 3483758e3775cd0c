"""What every tokenizer offers."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import ClassVar, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

Document = tuple[str, ...]
"""One text, as its fields. Most have one."""

Ids = NDArray[np.int32]


class Span(NamedTuple):
    """Where a token stands in its field, in characters. A marker stands nowhere."""

    field: int
    start: int | None
    end: int | None


class Tokenizer(ABC):
    kind: ClassVar[str]

    @property
    @abstractmethod
    def fingerprint(self) -> str: ...

    @property
    @abstractmethod
    def vocabulary(self) -> list[str]:
        """The vocabulary, by id."""

    @abstractmethod
    def encode(self, documents: Sequence[Document]) -> list[Ids]:
        """Ids for each document. None is empty: each opens with a marker."""

    @abstractmethod
    def spans(self, document: Document) -> list[Span]:
        """One span for each id that `encode` gives."""

    @abstractmethod
    def save(self, folder: Path) -> None: ...

    @classmethod
    @abstractmethod
    def load(cls, folder: Path) -> Self: ...
