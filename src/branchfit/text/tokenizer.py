"""What a tokenizer offers beyond the runtime's ids and offsets: an identity, and its files."""

from abc import abstractmethod
from pathlib import Path
from typing import ClassVar, Self

from branchfit.runtime.tokenizer import BaseTokenizer, Document, Ids, Span

__all__ = ["Document", "Ids", "Span", "Tokenizer"]


class Tokenizer(BaseTokenizer):
    kind: ClassVar[str]

    @property
    @abstractmethod
    def fingerprint(self) -> str: ...

    @property
    def names_emoji(self) -> bool:
        """Whether it reads the emoji that its vocabulary lacks as their names."""
        return False

    @property
    def field_marker(self) -> int | None:
        """The token that opens each field after the first, if it is one that no text can hold."""
        return None

    def with_emoji_names(self) -> Self:
        """One that names emoji, if this kind cannot otherwise tell them apart. Its fingerprint is the same."""
        return self

    @abstractmethod
    def save(self, folder: Path) -> None: ...

    @classmethod
    @abstractmethod
    def load(cls, folder: Path) -> Self: ...
