"""Texts as a caller in Python gives them."""

from collections.abc import Mapping
from typing import Any

from branchfit.data.frames import as_list, frame_columns
from branchfit.data.readers.rows import checked_text
from branchfit.errors import BranchFitError
from branchfit.text.tokenizer import Document

Text = str | Mapping[str, str]
"""A string or, for a model trained on several text columns, a mapping of those fields."""


def as_document(text: object, fields: tuple[str, ...], place: str) -> Document:
    if isinstance(text, str) and len(fields) == 1:
        return (checked_text(text, place),)
    if hasattr(text, "to_dict"):  # A row from pandas
        text = text.to_dict()
    if isinstance(text, Mapping) and all(isinstance(text.get(field), str) for field in fields):
        return tuple(checked_text(text[field], place) for field in fields)
    wanted = "a string" if len(fields) == 1 else f"a mapping with the strings {', '.join(map(repr, fields))}"
    raise BranchFitError(f"{place} is {str(text)[:40]!r}, a {type(text).__name__}: give {wanted}")


def as_documents(texts: Any, fields: tuple[str, ...]) -> list[Document]:
    return [as_document(text, fields, f"text {number}") for number, text in enumerate(text_list(texts))]


def only_document(text: Any, fields: tuple[str, ...]) -> Document:
    """One text, which may be a data frame of one row."""
    if frame_columns(text) is None:
        return as_document(text, fields, "the text")
    documents = as_documents(text, fields)
    if len(documents) != 1:
        raise BranchFitError(f"the data frame has {len(documents):,} rows: give one text, or one row")
    return documents[0]


def text_list(texts: Any) -> list[Any]:
    """A data frame gives a mapping for each row or, if it has one column, a string."""
    if isinstance(texts, str | bytes | Mapping):
        raise BranchFitError(f"a list of texts is needed, not one {type(texts).__name__}: pass [text], or a column")
    columns = frame_columns(texts)
    if columns is None:
        is_column = getattr(texts, "ndim", 1) == 2 and texts.shape[1] == 1
        return as_list(texts[:, 0] if is_column else texts)
    if len(columns) == 1:
        return next(iter(columns.values()))
    return [dict(zip(map(str, columns), row, strict=True)) for row in zip(*columns.values(), strict=True)]
