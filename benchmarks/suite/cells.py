"""The rows of one cell: a set, at a size, in one sample. Every system gets the same."""

import hashlib
import json
from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import pyarrow
from pyarrow import parquet

GROUPS = {
    "ten": (
        *("ag_news", "trec6", "banking77", "sst5", "cr"),
        *("subj", "emotion", "amazon_cf_en", "tweet_irony", "sms_spam"),
    ),
    "seven": ("amazon_cf_de", "sib200_arb", "sib200_deu", "sib200_hin", "sib200_rus", "sib200_zho", "zh_waimai"),
}
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
LABELS_A_CLASS = {"none": (0, 0), "few": (8, 5), "partly": (8, 5), "more": (64, 10)}
"""With up to `MANY_CLASSES` classes, and with more."""
MANY_CLASSES, MOST_SCORED, MOST_UNLABELLED = 20, 1000, 2000
CHOOSING_SEEDS = 1000
"""Where seeds start on training rows, so that the reported samples play no part in choosing defaults."""


class Row(NamedTuple):
    text: str
    label: str


@dataclass(frozen=True)
class Cell:
    name: str
    size: str
    sample: int
    seed: int
    on: str
    classes: list[str]
    labelled: list[Row]
    unlabelled: list[str]
    scored: list[Row]

    @cached_property
    def key(self) -> dict[str, str | int]:
        rows = hashlib.sha256(json.dumps([self.labelled, self.unlabelled, self.scored]).encode()).hexdigest()[:16]
        return {"set": self.name, "size": self.size, "sample": self.sample, "on": self.on, "rows": rows}


def draw(folder: Path, size: str, sample: int, on: str) -> Cell:
    seed = sample if on == "test" else CHOOSING_SEEDS + sample
    rows = shuffled(folder / "train.parquet", seed)
    classes = sorted({row.label for row in rows})
    labelled, rest = _first_of_each(rows, LABELS_A_CLASS[size][len(classes) > MANY_CLASSES])
    unlabelled: list[Row] = []
    if size in ("none", "partly"):
        spare = len(rest) - (0 if on == "test" else min(MOST_SCORED, len(rest) // 2))
        unlabelled = rest[: min(MOST_UNLABELLED, spare)]
        rest = rest[len(unlabelled) :]
    if on == "test":
        scored = shuffled(folder / "test.parquet", "test")[:MOST_SCORED]
    elif on == "train":
        scored = rest[:MOST_SCORED]
    else:
        # A class that the sample used up is left out, or there would be no row at all.
        left = Counter(row.label for row in rest)
        scored, _ = _first_of_each(rest, min([MOST_SCORED // len(classes), *left.values()]))
    return Cell(folder.name, size, sample, seed, on, classes, labelled, [row.text for row in unlabelled], scored)


def write_rows(path: Path, rows: list[Row]) -> Path:
    parquet.write_table(pyarrow.Table.from_pylist([row._asdict() for row in rows]), path)
    return path


def write_texts(path: Path, texts: list[str]) -> Path:
    parquet.write_table(pyarrow.table({"text": texts}), path)
    return path


def shuffled(path: Path, seed: int | str) -> list[Row]:
    """By a hash, since a generator's stream may change with its library's version and orphan the kept scores."""
    columns = parquet.read_table(path, columns=["text", "label"]).to_pydict()
    rows = map(Row, columns["text"], map(str, columns["label"]))
    return sorted(rows, key=lambda row: hashlib.sha256(f"{seed} {row.text}".encode()).digest())


def _first_of_each(rows: list[Row], count: int) -> tuple[list[Row], list[Row]]:
    """Each class's first rows, and the others."""
    seen: Counter[str] = Counter()
    first: list[Row] = []
    others: list[Row] = []
    for row in rows:
        seen[row.label] += 1
        (first if seen[row.label] <= count else others).append(row)
    # Shuffled again: a common class fills up first, which would leave the rare ones at the end of the file.
    return sorted(first, key=lambda row: hashlib.sha256(row.text.encode()).digest()), others
