"""Texts as a caller in Python gives them."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from branchfit.data.readers.rows import checked_text
from branchfit.errors import BranchFitError
from branchfit.text.tokenizer import Document

Text = str | Mapping[str, str]
"""A string or, for a model trained on several text columns, a mapping of those fields."""


def as_document(text: object, fields: tuple[str, ...], place: str) -> Document:
    if hasattr(text, "to_dict"):  # A data frame's row
        text = text.to_dict()
    if isinstance(text, str) and len(fields) == 1:
        return (checked_text(text, place),)
    if isinstance(text, Mapping) and all(isinstance(text.get(field), str) for field in fields):
        return tuple(checked_text(text[field], place) for field in fields)
    wanted = "a string" if len(fields) == 1 else f"a mapping with the strings {', '.join(map(repr, fields))}"
    raise BranchFitError(f"{place} is {str(text)[:40]!r}, a {type(text).__name__}: give {wanted}")


def text_list(given: Any) -> list[Any]:
    if isinstance(given, str | bytes | Mapping):
        raise BranchFitError(f"a list of texts is needed, not one {type(given).__name__}: pass [text], or a column")
    if getattr(given, "ndim", 1) == 2 and given.shape[1] == 1:
        return list(np.asarray(given)[:, 0])
    if hasattr(given, "columns"):
        return [dict(zip(map(str, given.columns), row, strict=True)) for row in np.asarray(given)]
    return list(given)


def training_documents(given: Any) -> tuple[tuple[str, ...], list[Document]]:
    """The fields, which are the first text's, and the documents."""
    texts = text_list(given)
    fields = tuple(texts[0]) if texts and isinstance(texts[0], Mapping) else ("text",)
    if "label" in fields:
        raise BranchFitError("the texts have a column 'label': pass it as y, and drop it from X")
    return fields, [as_document(text, fields, f"text {index}") for index, text in enumerate(texts)]
