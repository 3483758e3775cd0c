"""What every format is read into, before columns are given a meaning."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from types import NoneType
from typing import NamedTuple, Protocol

from branchfit.tasks.cell import Cell


class Record(NamedTuple):
    place: str
    """The file and line, for messages."""
    cells: dict[str, Cell]
    """Empty for a blank row."""
    sparse: bool = False
    """Whether a row may leave out an empty cell, as in JSON."""


class Source(Protocol):
    @property
    def name(self) -> str: ...

    @property
    def fingerprint(self) -> str:
        """Changes when the content does."""

    def records(self, wanted: Sequence[str]) -> Iterator[Record]:
        """`wanted` holds the needed columns, text first. They find the header, and name bare text."""


def column_key(name: str) -> str:
    """Headers match whatever their case and spacing."""
    return " ".join(name.split()).casefold()


def typed_cells(row: Mapping[str, object]) -> dict[str, Cell]:
    """A row of nulls is blank. An empty string was written on purpose."""
    return {name: as_cell(value) for name, value in row.items()} if set(map(type, row.values())) - {NoneType} else {}


def distinct(names: Sequence[str]) -> list[str]:
    """Number the repeats in a header, so that no column hides another."""
    seen: Counter[str] = Counter()
    numbered = []
    for name in names:
        seen[name] += 1
        numbered.append(f"{name} ({seen[name]})" if seen[name] > 1 else name)
    return numbered


def as_cell(value: object) -> Cell:
    """A typed format's value, spelled as a CSV export would spell it."""
    if isinstance(value, str):
        return value
    if isinstance(value, list):
        return [str(as_cell(item)) for item in value]
    if isinstance(value, bool):
        return "true" if value else "false"
    if value is None or value != value:
        return ""
    # pandas and spreadsheets store whole numbers as floats.
    return str(int(value)) if isinstance(value, float) and value.is_integer() else str(value)
