"""What the data check says of rows that repeat, or nearly repeat, one another."""

from collections.abc import Iterator

from branchfit.data.labelled import LabelledRows
from branchfit.data.readers.rows import repeat_key
from branchfit.data.repeats import Grouping, repeat_groups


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
