"""Labelled rows, and the stratified samples and splits that are made of them."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from branchfit.console import log
from branchfit.data.inputs import Inputs
from branchfit.data.records import Cell
from branchfit.data.rows import Rows, repeat_key
from branchfit.errors import BranchFitError
from branchfit.text.tokenizer import Document


@dataclass(frozen=True)
class Labelled:
    documents: list[Document]
    cells: list[Cell]

    def __len__(self) -> int:
        return len(self.documents)

    def select(self, indices: Sequence[int]) -> "Labelled":
        ordered = sorted(indices)
        return Labelled([self.documents[index] for index in ordered], [self.cells[index] for index in ordered])

    def sample(self, count: int, seed: int) -> "Labelled":
        return self.select(_stratified_order(self.cells, seed)[:count])

    def hold_out(self, share: float, seed: int) -> tuple["Labelled", "Labelled"]:
        """Repeats of a text stay on one side, and every class keeps a row to train on."""
        by_text = defaultdict(list)
        for index, document in enumerate(self.documents):
            by_text[repeat_key(document)].append(index)
        groups = list(by_text.values())
        unrepresented = set(map(str, self.cells))
        wanted = round(share * len(self))
        held: list[int] = []
        for position in _stratified_order([self.cells[group[0]] for group in groups], seed):
            group = groups[position]
            if unrepresented & (classes := {str(self.cells[index]) for index in group}):
                unrepresented -= classes
            elif len(held) + len(group) <= wanted:
                held += group
        return self.select(list(set(range(len(self))) - set(held))), self.select(held)


def read_labelled(rows: Rows) -> Labelled:
    documents, cells, unlabelled = [], [], []
    for row in rows:
        cell = row.values[0]
        if isinstance(cell, str) and not cell.strip():
            unlabelled.append(row.record.place)
        else:
            documents.append(row.document)
            cells.append(cell)
    if not documents:
        raise BranchFitError(f"no row of {rows.source.name} has a label in {rows.others[0]!r}: fill that column in")
    if unlabelled:
        log.warning(f"rows with no label are skipped: {len(unlabelled):,}, the first at {unlabelled[0]}")
    return Labelled(documents, cells)


def read_splits(inputs: Inputs, seed: int) -> dict[str, Labelled]:
    """The rows to train on, and those for `validation` and `test` where there are any."""
    data = inputs.settings
    splits = {
        role: read_labelled(Rows(inputs.sources[role], data.text, data.label))
        for role in ("train", "validation", "test")
        if role in inputs.sources
    }
    train = splits["train"]
    train = train.select([index for index, document in enumerate(train.documents) if not inputs.excludes(document)])
    if not train:
        raise BranchFitError("data.exclude leaves no row to train on: check that it names the right file")
    if data.sample:
        if data.sample > len(train) + len(splits.get("validation", ())):
            raise BranchFitError(f"data.sample={data.sample} is more than the {len(train):,} labelled rows: lower it")
        wanted = data.sample
        if "validation" in splits:
            share = min(round(data.holdout * wanted), wanted - 1)
            splits["validation"] = splits["validation"].sample(max(share, wanted - len(train)), seed)
            wanted -= len(splits["validation"])
        train = train.sample(wanted, seed)
    splits["train"] = train
    if "validation" not in splits:
        splits["train"], splits["validation"] = train.hold_out(data.holdout, seed)
    if data.test_sample and "test" in splits:
        splits["test"] = splits["test"].sample(data.test_sample, seed=0)
    return {role: splits[role] for role in ("train", "validation", "test") if splits.get(role)}


def _stratified_order(cells: Sequence[Cell], seed: int) -> list[int]:
    """A random order that opens with one row of each class, and of which every prefix is stratified."""
    random = np.random.default_rng(seed)
    classes = np.unique([str(cell) for cell in cells], return_inverse=True)[1]
    places = np.empty(len(cells))
    shuffled = random.permutation(len(cells))
    by_class = shuffled[classes[shuffled].argsort(kind="stable")]
    for members in np.split(by_class, np.bincount(classes).cumsum()[:-1]):
        places[members] = (np.arange(len(members)) + 0.5) / len(members)
        places[members[:1]] = 0
    return list(shuffled[places[shuffled].argsort(kind="stable")].tolist())
