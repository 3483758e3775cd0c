"""Texts as a caller gives them."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from .errors import BranchFitError
from .tokenizer import Document

Text = str | Mapping[str, str]
"""A string or, for a model trained on several text columns, a mapping of those fields."""

MAX_TEXT_CHARACTERS = 10_000_000


def as_document(text: object, fields: tuple[str, ...], place: str) -> Document:
    if isinstance(text, str) and len(fields) == 1:
        return (checked_text(text, place),)
    if hasattr(text, "to_dict"):  # A row from pandas
        text = text.to_dict()
    if isinstance(text, Mapping) and all(isinstance(text.get(field), str) for field in fields):
        return tuple(checked_text(text[field], place) for field in fields)
    wanted = "a string" if len(fields) == 1 else f"a mapping with the strings {', '.join(map(repr, fields))}"
    raise BranchFitError(f"{place} is {str(text)[:40]!r}, a {type(text).__name__}: give {wanted}")


def refuse_if_one_text(texts: object) -> None:
    if isinstance(texts, str | bytes | Mapping):
        raise BranchFitError(f"a list of texts is needed, not one {type(texts).__name__}: pass [text], or a column")


def as_documents(texts: Any, fields: tuple[str, ...]) -> list[Document]:
    refuse_if_one_text(texts)
    if getattr(texts, "ndim", 1) == 2 and texts.shape[1] == 1:
        texts = np.asarray(texts)[:, 0]
    elif hasattr(texts, "columns"):
        texts = [dict(zip(map(str, texts.columns), row, strict=True)) for row in np.asarray(texts)]
    return [as_document(text, fields, f"text {index}") for index, text in enumerate(texts)]


def checked_text(text: str, place: str) -> str:
    """As a tokenizer can take it. `place` names it in an error."""
    if len(text) > MAX_TEXT_CHARACTERS:
        raise BranchFitError(f"{place} is over the limit of {MAX_TEXT_CHARACTERS:,} characters for a text: split it")
    # Half an emoji, left by cutting UTF-16 text short, is valid JSON but cannot be encoded.
    return str(text) if text.isascii() else text.encode("utf-8", "replace").decode()
