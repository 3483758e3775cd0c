"""Classes that look like a mistake in saving or reading a file."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from decimal import Decimal

from branchfit.data.labelled import LabelledRows
from branchfit.data.readers.folders import SPLIT_NAMES
from branchfit.tasks.base import Task
from branchfit.tasks.cell import label_key

_NUMBER = re.compile(r"\s*[+-]?(\d{1,30}[.,]?\d{0,30}|[.,]\d{1,30})\s*")
# What each tool writes for an empty cell.
_MISSING = {
    **dict.fromkeys(("nan", "NaN", "NaT", "<NA>", "None"), "pandas writes"),
    **dict.fromkeys(("NA", "NA_character_"), "R writes"),
    **dict.fromkeys(("null", "NULL", "(null)", "\\N"), "databases write"),
    **dict.fromkeys(("#N/A", "#NV", "#NULL!", "#REF!", "#VALUE!", "#NAME?", "#DIV/0!", "(blank)"), "Excel writes"),
    **dict.fromkeys((".", "-9", "-99", "-999"), "statistics programs write"),
    **dict.fromkeys(("undefined", "nil", "<nil>"), "scripts write"),
    **dict.fromkeys(("N/A", "n/a", "-", "?"), "people type"),
}
_LEFT_OVER = re.compile(r"""^\s*[\[{"']\s*[\[{"'\d]|["'\d][\]}]+\s*$|^__label__""")
_JOINERS = ("#", ",", ";", "|", "+", "/", "&", "\n", " ")
_FEWEST_ROWS_TO_JUDGE = 10
_FEWEST_ROWS_TOGETHER = 3


def odd_classes(table: LabelledRows, task: Task) -> Iterator[str]:
    """Warnings, for each label column in turn."""
    for column in range(len(table[0].cells)):
        places: dict[str, str] = {}
        counts: Counter[str] = Counter()
        rows_of: dict[str, list[int]] = defaultdict(list)
        for number, row in enumerate(table):
            for label in () if (cell := row.cells[column]) is None else task.classes(cell):
                places.setdefault(label, row.place)
                counts[label] += 1
                rows_of[label].append(number)
        if _FEWEST_ROWS_TO_JUDGE <= counts.total() < 2 * len(counts) and all(map(_NUMBER.fullmatch, counts)):
            yield "the labels are numbers that seldom repeat, and each is a class: to predict one, use task=regression"
            continue
        yield from _near_spellings(places)
        yield from _joined(places, task)
        yield from _inseparable(rows_of, places)
        if {"train", "test"} <= {SPLIT_NAMES.get(label.lower()) for label in places}:
            yield "the classes 'train' and 'test' look like splits: give each a folder per class, or check data.label"
        for label in sorted(_MISSING.keys() & places.keys()):
            yield (
                f"the class {label!r} ({places[label]}) looks like a missing value, as {_MISSING[label]} one: "
                "if it is one, empty those cells"
            )
        if left := [label for label in places if _LEFT_OVER.search(label)]:
            yield (
                f"the class {left[0][:40]!r} ({places[left[0]]}) looks like another tool's notation: "
                "write plain names, or use task=multi_label for lists"
            )


def _near_spellings(places: dict[str, str]) -> Iterator[str]:
    spellings: dict[object, list[str]] = defaultdict(list)
    for label in places:
        is_number = _NUMBER.fullmatch(label)
        spellings[Decimal(label.replace(",", ".")) if is_number else label_key(label).casefold()].append(label)
    for key, alike in spellings.items():
        if alike[1:]:
            listed = " and ".join(f"{label!r} ({places[label]})" for label in alike[:3])
            how = "differ only in case or spacing" if isinstance(key, str) else "are the same number"
            yield f"the labels {listed} {how}, and count as different classes: if they are one, spell them alike"


def _inseparable(rows_of: dict[str, list[int]], places: dict[str, str]) -> Iterator[str]:
    """A form joins the ticked options with commas, and an option can hold one too."""
    together: dict[tuple[int, ...], list[str]] = defaultdict(list)
    for label, rows in rows_of.items():
        together[tuple(rows)].append(label)
    for shared_rows, labels in together.items():
        if labels[1:] and len(shared_rows) >= _FEWEST_ROWS_TOGETHER:
            yield (
                f"the labels {' and '.join(repr(label[:40]) for label in labels[:4])} ({places[labels[0]]}) always "
                "stand together: if they are one option that was split at its own commas, "
                "join the options with ';' and give \"task.separators=';'\""
            )


def _joined(places: dict[str, str], task: Task) -> Iterator[str]:
    for joiner in _JOINERS:
        for label in places:
            parts = {part.strip() for part in label.split(joiner)}
            if len(parts) > 1 and parts <= places.keys():
                yield (
                    f"the class {label[:60]!r} ({places[label]}) looks like several: if it is, "
                    f"use task=multi_label with {joiner!r} in task.separators"
                )
                break
