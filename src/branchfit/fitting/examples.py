"""Labelled rows, as fitting takes them."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor


class Examples(NamedTuple):
    documents: Sequence[int]
    """Positions in the source of states."""
    targets: Tensor
