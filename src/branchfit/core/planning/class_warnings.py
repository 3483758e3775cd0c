"""Warnings about classes that some of a head's rows lack, or that a head would lose."""

from collections.abc import Sequence
from pathlib import Path

from branchfit.data.head_plan import HeadPlan
from branchfit.errors import listing
from branchfit.store.head import head_files, head_labels

MOST_WARNINGS = 20
"""Of each kind, since a run may have thousands of heads."""


def unscored_classes(heads: Sequence[HeadPlan], name_heads: bool) -> list[str]:
    warnings = []
    for head in heads:
        whose = f"for {head.name!r}, " if name_heads else ""
        for split, rows in head.rows.items():
            present = {label for cell in rows.cells for label in head.task.classes(cell)}
            lacking = [label for label in head.task.labels if label not in present]
            if present and lacking:
                them = "them" if lacking[1:] else "it"
                warnings.append(
                    f"{whose}no {split} row has the class {listing(lacking)}, so those scores say nothing of {them}"
                )
    return warnings[:MOST_WARNINGS]


def unseen_labels(heads: Sequence[HeadPlan], name_heads: bool) -> list[str]:
    warnings = []
    for head in heads:
        whose = f"for {head.name!r}, " if name_heads else ""
        for split, rows in head.rows.items():
            unseen = head.final_task.unseen_labels(rows.cells)
            if unseen:
                warnings.append(f"{whose}{split} {unseen}")
    return warnings[:MOST_WARNINGS]


def lost_classes(heads: Sequence[HeadPlan], model: Path) -> dict[str, list[str]]:
    """By head, the classes that the head of its name in `model` has, and that it lacks."""
    files = head_files(model)
    lost = {
        head.name: [label for label in head_labels(files[head.name]) if label not in head.final_task.labels]
        for head in heads
        if head.name in files and head.task.has_classes
    }
    return {name: labels for name, labels in lost.items() if labels}


def lost_class_warnings(heads: Sequence[HeadPlan], model: Path) -> list[str]:
    return [
        f"the head {name!r} in {model} has the class {listing(labels)}, and this one would replace it without: "
        "to teach it these rows and keep the rest, use `branchfit update`"
        for name, labels in lost_classes(heads, model).items()
    ][:MOST_WARNINGS]
