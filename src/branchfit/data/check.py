"""The data check: what users should know about their labelled rows before training on them."""

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import islice

from branchfit.data.labelled import LabelledRow, LabelledRows, labelled
from branchfit.data.odd_classes import odd_classes
from branchfit.data.readers.rows import repeat_key
from branchfit.data.repeat_check import describe_repeats
from branchfit.data.repeats import Grouping, repeat_groups
from branchfit.tasks.base import Task

_MOST_SHOWN = 12


def describe(
    tables: dict[str, LabelledRows], task: Task, names: Sequence[str], grouping: Grouping = repeat_groups
) -> Iterator[str]:
    """Lines that count rows, repeats and classes. `names` are those of the label columns."""
    yield ", ".join(f"{len(table):,} {split} rows" for split, table in tables.items())
    train = tables["train"]
    yield from describe_repeats(train, grouping)
    for column, name in enumerate(names[:_MOST_SHOWN]):
        counts = Counter(label for cell in labelled(train, column).cells for label in task.classes(cell)).most_common()
        shown = [f"{label[:40]!r} {count:,}" for label, count in counts]
        if len(shown) > _MOST_SHOWN:
            shown[_MOST_SHOWN - 3 : -3] = [f"{len(shown) - _MOST_SHOWN:,} more"]
        if shown:
            yield f"Classes of {name}: {', '.join(shown)}"


def warnings(tables: dict[str, LabelledRows], task: Task, text: Sequence[str] = ()) -> Iterator[str]:
    """Warnings about labels and columns that may be wrong. `text` names the text columns."""
    yield from _conflicts([*tables["train"], *tables.get("validation", ())])
    yield from islice(odd_classes([row for table in tables.values() for row in table], task), _MOST_SHOWN)
    for at, column in enumerate(text):
        if len(texts := {row.document[at].strip() for row in tables["train"]}) == 1:
            held = repr(own[:40]) if (own := texts.pop()) else "nothing"
            yield f"the column {column!r} holds {held} in every training row, so it tells the model nothing"
    if 2 * (bare := sum(row.cells[0] == [] for row in tables["train"])) > len(tables["train"]):
        yield f"{bare:,} training rows say that no label applies: if they are not labelled yet, leave their cells blank"


def _conflicts(table: LabelledRows) -> Iterator[str]:
    firsts: dict[tuple[str | None, int], LabelledRow] = {}
    places: dict[str, str] = {}
    for row in table:
        first = firsts.setdefault((row.group, repeat_key(row.document)), row)
        if any(None not in pair and pair[0] != pair[1] for pair in zip(first.cells, row.cells, strict=True)):
            places.setdefault(first.place, row.place)
    if places:
        one, other = next(iter(places.items()))
        yield f"texts with conflicting labels: {len(places):,}, such as {one} and {other}. Keep one label for each"
