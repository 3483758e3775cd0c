"""A caller's list, array, series or data frame, as plain Python values."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from branchfit.errors import BranchFitError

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
