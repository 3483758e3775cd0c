"""Labels that are the same to a reader are one class, under one of the spellings that were given."""

import logging
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import TypeVar

from branchfit.data.readers.records import say_once
from branchfit.tasks.cell import Cell, Value, label_key, labels_in
from branchfit.tasks.multi_label import MultiLabel, split_labels

MaybeCell = TypeVar("MaybeCell", Cell, Cell | None)


def one_spelling(cells: Sequence[MaybeCell], known: Iterable[str] = ()) -> list[MaybeCell]:
    """A `known` class keeps its name, also beside another that looks like it. Otherwise the plainest one wins."""
    changed = _new_spellings(cells, known)
    if not changed:
        return list(cells)
    label, name = min(changed.items())
    say_once(f"Labels that look the same are one class, such as {label[:40]!a} and {name[:40]!a}", logging.INFO)

    def respelled(cell: Cell) -> Cell:
        if isinstance(cell, str):
            return changed.get(cell, cell)
        return sorted({changed.get(label, label) for label in cell})

    return [cell and respelled(cell) for cell in cells]


def _new_spellings(cells: Iterable[Cell | None], known: Iterable[str]) -> dict[str, str]:
    counts = Counter(label for cell in cells if cell for label in ([cell] if isinstance(cell, str) else cell))
    classes = dict.fromkeys(known)
    alike: dict[str, list[str]] = defaultdict(list)
    for label in (*classes, *sorted(counts, key=lambda label: (label != label_key(label), -counts[label], label))):
        alike[label_key(label)].append(label)
    names = {label: alike[label_key(label)][0] for label in counts if label not in classes}
    return {label: name for label, name in names.items() if name != label}


def look_alike(one: Cell | None, other: Cell | None) -> bool:
    """Whether two cells differ at most in their spelling."""
    if isinstance(one, list) and isinstance(other, list):
        return set(map(label_key, one)) == set(map(label_key, other))
    if isinstance(one, str) and isinstance(other, str):
        return label_key(one) == label_key(other)
    return one == other


def split_options(values: Iterable[Value], task: MultiLabel) -> Iterator[str]:
    """A warning, if cells join their labels with one separator and are also split at commas."""
    written = [cell for cell in values if isinstance(cell, str) and isinstance(labels_in(cell), str)]
    joiners = [joiner for joiner in task.separators if joiner != "," and any(joiner in cell for cell in written)]
    if not joiners or "," not in task.separators:
        return
    for cell in written:
        for option in split_labels(cell.strip().strip("[]"), joiners[0]):
            if (parts := split_labels(option, ",", task.labels))[1:]:
                yield (
                    f"the option {option[:60]!r} is split into {' and '.join(repr(part[:40]) for part in parts[:4])}, "
                    f"though other labels are joined by {joiners[0]!r}: if it is one label, "
                    f"give \"task.separators='{joiners[0]}'\""
                )
                return
