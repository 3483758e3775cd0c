"""Texts as a caller in Python gives them: in a list, an array, a series or any library's data frame."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from branchfit.errors import BranchFitError
from branchfit.runtime.texts import Text, as_document, refuse_if_one_text
from branchfit.text.tokenizer import Document

__all__ = ["Text", "as_document", "as_documents", "as_list", "frame_columns", "only_document", "text_list"]

# These never pay for the import of narwhals.
_PLAIN = (list, tuple, str, Mapping, Iterator, np.ndarray)


def frame_columns(given: Any) -> dict[Any, list[Any]] | None:
    """The columns of any library's data frame, by name. None for what is not a data frame."""
    if given is None or isinstance(given, _PLAIN):
        return None
    import narwhals

    try:
        frame = narwhals.from_native(given, pass_through=True)
    except narwhals.exceptions.DuplicateError:
        raise BranchFitError("the data frame has two columns of one name: rename one") from None
    if isinstance(frame, narwhals.LazyFrame):
        frame = frame.collect()
    if not isinstance(frame, narwhals.DataFrame):
        return None
    return {column.name: column.to_list() for column in frame.iter_columns()}


def as_list(given: Any) -> list[Any]:
    """The items of a list, an array or a series, by position."""
    if hasattr(given, "to_pylist"):  # Arrow would give scalars of its own.
        return list(given.to_pylist())
    if hasattr(given, "toarray"):  # A sparse matrix
        given = given.toarray()
    return list(given.tolist() if isinstance(given, np.ndarray) else given)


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
