"""The data check: what users should know about their labelled rows before training on them."""

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import islice

from branchfit.data.labelled import LabelledRow, LabelledRows, labelled
from branchfit.data.odd_classes import odd_classes
from branchfit.data.readers.rows import repeat_key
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


def describe_repeats(train: LabelledRows, grouping: Grouping = repeat_groups) -> Iterator[str]:
    groups = _groups(train, grouping)
    texts = {(row.group, repeat_key(row.document)): group for row, group in zip(train, groups, strict=True)}
    if repeats := len(train) - len(texts):
        yield f"Training rows that repeat another's text: {repeats:,}"
    if near_repeats := len(texts) - len(set(texts.values())):
        yield f"Training rows that nearly repeat another's, as a reply or an edit does: {near_repeats:,}"


def repeats_of_train(tables: dict[str, LabelledRows], grouping: Grouping = repeat_groups) -> Iterator[str]:
    """Warnings of rows to score that the model has as good as learned."""
    train = tables["train"]
    for split in filter(tables.get, ("validation", "test")):
        rows = tables[split]
        groups = _groups(train + rows, grouping)
        trained = set(groups[: len(train)])
        texts = {repeat_key(row.document) for row in train}
        repeats = [row for row, group in zip(rows, groups[len(train) :], strict=True) if group in trained]
        if exact := [row for row in repeats if repeat_key(row.document) in texts]:
            yield (
                f"{split} rows that also stand in train flatter the score: {len(exact):,} of {len(rows):,}, "
                f"the first at {exact[0].place}. Give the {split} file as data.exclude to drop them from train"
            )
        if near := [row for row in repeats if repeat_key(row.document) not in texts]:
            yield (
                f"{split} rows that nearly repeat a training row may flatter the score: {len(near):,} of "
                f"{len(rows):,}, the first at {near[0].place}. Keep a text and its copies in one file"
            )


def _groups(table: LabelledRows, grouping: Grouping) -> list[tuple[str | None, int]]:
    """Rows of different heads are no repeats of each other."""
    groups = grouping([row.document for row in table])
    return [(row.group, group) for row, group in zip(table, groups, strict=True)]
