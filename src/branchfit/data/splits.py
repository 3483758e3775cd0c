"""Stratified samples, hold-outs and folds. A group of repeats never straddles a split."""

from collections.abc import Sequence

import numpy as np

from branchfit.data.inputs import DataSettings
from branchfit.data.labelled import LabelledRows
from branchfit.data.repeats import Grouping, members, repeat_groups
from branchfit.errors import BranchFitError
from branchfit.tasks.base import Task
from branchfit.text.tokenizer import Document


def sampled(tables: dict[str, LabelledRows], data: DataSettings, task: Task, seed: int) -> dict[str, LabelledRows]:
    """What `data.sample` and `data.test_sample` leave of the files' rows."""
    tables = dict(tables)
    if wanted := data.sample:
        train, available = tables["train"], len(tables["train"]) + len(tables.get("validation", ()))
        if wanted > available:
            raise BranchFitError(f"data.sample={wanted} is more than the {available:,} labelled rows: lower it")
        if "validation" in tables:
            share = min(round(data.holdout * wanted), wanted - 1)
            tables["validation"] = sample(tables["validation"], max(share, wanted - len(train)), task, seed)
            wanted -= len(tables["validation"])
        tables["train"] = sample(train, wanted, task, seed)
    if data.test_sample and "test" in tables:
        tables["test"] = sample(tables["test"], data.test_sample, task, seed=0)
    return tables


def sample(table: LabelledRows, count: int, task: Task, seed: int) -> LabelledRows:
    return [table[index] for index in sorted(_stratified_order(_strata(table, task)[0], seed)[:count])]


def hold_out(
    table: LabelledRows, share: float, task: Task, seed: int, grouping: Grouping = repeat_groups
) -> tuple[LabelledRows, LabelledRows]:
    """Every class of every head keeps a row to train on."""
    repeats = members(grouping([row.document for row in table]))
    strata = _strata(table, task)
    unrepresented = {(column, stratum) for column, own in enumerate(strata) for stratum in own}
    wanted = round(share * len(table))
    held: set[int] = set()
    for position in _stratified_order([strata[0][rows[0]] for rows in repeats], seed):
        rows = repeats[position]
        if unrepresented & (present := {(column, own[row]) for column, own in enumerate(strata) for row in rows}):
            unrepresented -= present
        elif len(held) + len(rows) <= wanted:
            held.update(rows)
    return [row for index, row in enumerate(table) if index not in held], [table[index] for index in sorted(held)]


def folds(
    documents: Sequence[Document], strata: Sequence[str], count: int, seed: int, grouping: Grouping = repeat_groups
) -> list[list[int]]:
    """The positions in each of up to `count` folds. There are none if all the texts are one."""
    repeats = members(grouping(documents))
    order = sorted(np.random.default_rng(seed).permutation(len(repeats)), key=lambda at: strata[repeats[at][0]])
    count = min(count, len(repeats)) if len(repeats) > 1 else 0
    return [sorted(row for position in order[fold::count] for row in repeats[position]) for fold in range(count)]


def _strata(table: LabelledRows, task: Task) -> list[list[str]]:
    """For each label column, each row's group and class."""
    columns = []
    for cells in zip(*(row.cells for row in table), strict=True):
        present = [cell for cell in cells if cell is not None]
        classes = iter(task.strata(present) if present else ())
        columns.append(
            [repr((row.group, cell is None or next(classes))) for row, cell in zip(table, cells, strict=True)]
        )
    return columns


def _stratified_order(strata: Sequence[str], seed: int) -> list[int]:
    """A random order that opens with one row of each class, and of which every prefix is stratified."""
    random = np.random.default_rng(seed)
    numbers = {stratum: number for number, stratum in enumerate(sorted(set(strata)))}
    classes = np.array([numbers[stratum] for stratum in strata])
    places = np.empty(len(strata))
    shuffled = random.permutation(len(strata))
    by_class = shuffled[classes[shuffled].argsort(kind="stable")]
    for rows in np.split(by_class, np.bincount(classes).cumsum()[:-1]):
        # A random offset, or many small classes would all wait for the same point of the order.
        places[rows] = (np.arange(len(rows)) + random.random()) / len(rows)
        places[rows[:1]] = 0
    return list(shuffled[places[shuffled].argsort(kind="stable")].tolist())
