"""What every format is read into, before columns are given a meaning."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from branchfit.tasks.cell import Literal, Value


@dataclass(frozen=True)
class ReadOptions:
    encoding: str = "utf-8"
    sheet: str | None = None
    format: str | None = None
    """Stands in for the extension."""
    columns: tuple[str, ...] | None = None
    """Stand in for a table's header."""


class Record(NamedTuple):
    place: str
    """The file and line, for messages."""
    cells: dict[str, Value]
    """Empty for a blank row."""
    sparse: bool = False
    """Whether a row may leave out an empty cell, as in JSON."""
    unusable: str = ""
    """Why its labels do not count, to follow the word "rows"."""
    file: int = 0
    """Its number among the source's."""
    separator: str = ","
    """Between the cells of the CSV or TSV file that it came from."""


class Source(Protocol):
    @property
    def name(self) -> str: ...

    @property
    def fingerprint(self) -> str:
        """Changes when the content does."""

    def records(self, text: Sequence[str], others: Sequence[str] = ()) -> Iterator[Record]:
        """These are the needed columns. They find the header, and name bare text."""


def column_key(name: str) -> str:
    """Headers match whatever their case and spacing."""
    return " ".join(name.split()).casefold()


def typed_cells(row: Mapping[str, Value]) -> dict[str, Value]:
    """A row of nulls is blank. An empty string was written on purpose."""
    return dict(row) if any(cell or not isinstance(cell, Literal) for cell in row.values()) else {}


def distinct(names: Sequence[str]) -> list[str]:
    """Number the repeats in a header, so that no column hides another."""
    seen: Counter[str] = Counter()
    numbered = []
    for name in names:
        seen[name] += 1
        numbered.append(f"{name} ({seen[name]})" if seen[name] > 1 else name)
    return numbered
