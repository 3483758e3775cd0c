"""What is kept of a file's rows, and the estimate that is made from it. Both are plain NumPy."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Flags = NDArray[np.bool_]
Positions = NDArray[np.intp]

Method = Literal["exact", "checked_and_model", "checked", "model"]

Z = 1.959964
"""The standard errors on each side of a 95% interval."""
_NUMBERS_IN_A_BLOCK = 500_000


class HeldOut(NamedTuple):
    """Rows from the model's training, as it answers them without having learned them. Each is [rows, labels]."""

    predicted: Floats
    truth: Floats


class ErrorRate(NamedTuple):
    """All that a head without held-out rows knows of its errors."""

    wrong: int
    rows: int
    shares: Sequence[float]
    """Of the classes in training, if they are known."""


@dataclass
class Tally:
    kind: str
    """The task's."""
    labels: list[str]
    """The model's, and then any that only the checked rows have."""
    predicted: NDArray[Any]
    """[rows, the model's labels]: probabilities, or a regression's values. It may be on disk."""
    decided: Flags
    """The model's decisions, likewise."""
    labelled: Positions
    """The rows that have a label, in order."""
    truth: NDArray[Any]
    """[labelled rows, labels]"""
    errors: HeldOut | ErrorRate | None = None
    origins: NDArray[np.str_] | None = None
    """How each labelled row was picked, if the labelling page says so. It is empty for any other row."""
    keys: NDArray[np.int64] | None = None
    """Equal for the rows of one text."""
    out_of_fold: Positions = field(default_factory=lambda: np.zeros(0, np.intp))
    """The rows that the model learned, and that are predicted by a fold that did not."""
    memorised: Positions | None = field(default_factory=lambda: np.zeros(0, np.intp))
    """The other rows that it learned. None if it is not known which they are."""
    unread: Positions = field(default_factory=lambda: np.zeros(0, np.intp))
    spread: float = 1
    """The standard deviation of a regression's values in training."""

    def __len__(self) -> int:
        return len(self.predicted)

    def __post_init__(self) -> None:
        self.has_classes = self.kind != "regression"
        self.is_labelled = self.mask(self.labelled)

    def mask(self, rows: Positions) -> Flags:
        mask = np.zeros(len(self), bool)
        mask[rows] = True
        return mask

    def predictions(self, rows: Positions) -> Floats:
        return self.padded(self.predicted[rows])

    def padded(self, scores: NDArray[Any]) -> Floats:
        """With 0 for the labels that the model lacks."""
        padded = np.zeros((len(scores), len(self.labels)))
        padded[:, : scores.shape[1]] = scores
        return padded

    def blocks(self, rows: Positions) -> Iterator[Positions]:
        """Few enough rows at a time for memory to stay flat."""
        step = max(1, _NUMBERS_IN_A_BLOCK // len(self.labels))
        return (rows[start : start + step] for start in range(0, len(rows), step))

    def truth_of(self, rows: Positions) -> NDArray[Any]:
        return self.truth[np.searchsorted(self.labelled, rows)]

    def known_total(self, rows: Positions) -> Floats:
        """The sum of the labels that these rows have."""
        total: Floats = self.truth_of(rows[self.is_labelled[rows]]).sum(0, dtype=float)
        return total

    @property
    def unmeasured(self) -> Positions:
        """The model's classes that no held-out row has, such as one that it knows by its name alone."""
        if not (self.has_classes and isinstance(self.errors, HeldOut)):
            return np.zeros(0, np.intp)
        return np.flatnonzero(~self.errors.truth.any(0))

    def with_copies_labelled(self) -> "Tally":
        """A row with no label takes that of the first labelled row with its text. Its origin is then "copy"."""
        if self.keys is None or self.origins is None:
            return self
        keys, first = np.unique(self.keys[self.labelled], return_index=True)
        labelled = np.flatnonzero(np.isin(self.keys, keys))
        sources = first[np.searchsorted(keys, self.keys[labelled])]
        had_label = self.is_labelled[labelled]
        sources[had_label] = np.arange(len(self.labelled))
        origins = np.where(had_label, self.origins[sources], "copy")
        return replace(self, labelled=labelled, truth=self.truth[sources], origins=origins)


class Estimate(NamedTuple):
    """Of some rows' mean, for each label."""

    share: Floats
    low: Floats
    high: Floats
    rows: int
    checked: int
    method: Method


def combined(parts: Sequence[Estimate], independent: bool = True) -> Estimate:
    """If the parts' errors are independent, each side's distances add in squares (the MOVER method)."""
    rows = sum(part.rows for part in parts)
    weights = np.array([part.rows / rows for part in parts])
    share = weights @ np.array([part.share for part in parts])
    below = np.sqrt(weights**2 @ np.array([part.share - part.low for part in parts]) ** 2)
    above = np.sqrt(weights**2 @ np.array([part.high - part.share for part in parts]) ** 2)
    if not independent:
        below = weights @ np.array([part.share - part.low for part in parts])
        above = weights @ np.array([part.high - part.share for part in parts])
    methods = {part.method for part in parts}
    # It is only as sure as its least sure part.
    order: tuple[Method, ...] = ("model", "checked_and_model", "checked", "exact")
    method = next(method for method in order if method in methods)
    return Estimate(share, share - below, share + above, rows, sum(part.checked for part in parts), method)
