"""Texts as a caller in Python gives them."""

from typing import Any

from branchfit.data.frames import as_list, frame_columns
from branchfit.errors import BranchFitError
from branchfit.runtime.texts import Text, as_document, refuse_if_one_text
from branchfit.text.tokenizer import Document

__all__ = ["Text", "as_document", "as_documents", "only_document", "text_list"]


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
    refuse_if_one_text(texts)
    columns = frame_columns(texts)
    if columns is None:
        is_column = getattr(texts, "ndim", 1) == 2 and texts.shape[1] == 1
        return as_list(texts[:, 0] if is_column else texts)
    if len(columns) == 1:
        return next(iter(columns.values()))
    return [dict(zip(map(str, columns), row, strict=True)) for row in zip(*columns.values(), strict=True)]
