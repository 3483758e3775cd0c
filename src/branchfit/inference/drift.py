"""Whether a file's texts are like the ones that a head was trained on.

The share of novel texts, and the shares of the predicted classes, are compared with those of the head's held-out rows.
Novelty is judged without the head's adapter, at the cost of a second pass, as an adapter hides off-topic texts.
Each counts as drift only if it is both large and unlikely to be chance, since a large file makes any gap significant.
"""

import heapq
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from scipy.stats import chi2_contingency, fisher_exact

from branchfit.data.readers.rows import Rows, chunks
from branchfit.fitting.summary import expected_counts
from branchfit.inference.model import Model
from branchfit.inference.review import summary_of
from branchfit.store.head import SavedHead
from branchfit.tasks.base import Classes

_CHANCE = 0.01
_LEAST_RISE_IN_NOVEL, _LEAST_SHIFT_OF_CLASSES = 0.04, 0.1
_CHARACTERS_SHOWN = 500


def drift(model: Model, head: SavedHead, rows: Rows, shown: int) -> dict[str, Any]:
    """As `branchfit drift` prints it."""
    summary, task = summary_of(plain := head.without_adapter()), head.description.task
    counts_classes = any(summary_of(head).evidence.predicted)
    heads = {"plain": plain} | ({"adapted": head} if counts_classes and head is not plain else {})
    count, novel, predicted = 0, 0, torch.zeros(len(task.labels), dtype=torch.float64)
    furthest: list[dict[str, Any]] = []
    for chunk in chunks(rows, lambda row: row.document):
        outputs = model.outputs([row.document for row in chunk], heads)
        novelty = summary.novelty(outputs["plain"])
        count, novel = count + len(chunk), novel + int((novelty > 1).sum())
        if counts_classes and isinstance(task, Classes):
            predicted += expected_counts(task, outputs.get("adapted", outputs["plain"]).logits)
        found = (
            {"row": row.number, "novelty": round(own, 4), "text": " | ".join(row.document)[:_CHARACTERS_SHOWN]}
            for row, own in zip(chunk, novelty.tolist(), strict=True)
        )
        furthest = heapq.nlargest(shown, [*furthest, *found], key=lambda row: row["novelty"])
    return compared(head, count, novel, predicted.tolist()) | {"furthest": furthest}


def compared(head: SavedHead, rows: int, novel: int, predicted: Sequence[float]) -> dict[str, Any]:
    evidence, before = summary_of(head.without_adapter()).evidence, summary_of(head).evidence.predicted
    share, usual = novel / rows, evidence.novel_rows / evidence.rows
    table = [[novel, rows - novel], [evidence.novel_rows, evidence.rows - evidence.novel_rows]]
    chance = float(fisher_exact(table, "greater").pvalue)
    is_large = share - usual >= _LEAST_RISE_IN_NOVEL
    texts = {"drift": is_large and chance < _CHANCE, "share": share, "training_share": usual, "p": chance}
    classes = _class_shift(head.description.task.labels, predicted, before) if any(predicted) and any(before) else None
    return {
        "drift": texts["drift"] or bool(classes and classes["drift"]),
        "rows": rows,
        "novel": texts,
        "classes": classes,
    }


def _class_shift(labels: Sequence[str], *counts: Sequence[float]) -> dict[str, Any]:
    table = np.array(counts)
    now, before = table / table.sum(1, keepdims=True)
    shift, chance = float(np.abs(now - before).sum() / 2), float(chi2_contingency(table[:, table.any(0)]).pvalue)
    return {
        "drift": shift >= _LEAST_SHIFT_OF_CLASSES and chance < _CHANCE,
        "shift": shift,
        "p": chance,
        "shares": dict(zip(labels, now.round(4).tolist(), strict=True)),
        "training_shares": dict(zip(labels, before.round(4).tolist(), strict=True)),
    }


def in_words(found: dict[str, Any], head: SavedHead) -> str:
    novel, classes = found["novel"], found["classes"]
    share, usual = novel["share"], novel["training_share"]
    said = f"{share:.0%} of the {found['rows']:,} texts are novel, against {usual:.0%} in training."
    if classes and classes["drift"]:
        now, before = classes["shares"], classes["training_shares"]
        label = max(now, key=lambda label: abs(now[label] - before[label]))
        said += f" The classes' shares have moved: {label!r} most, from {before[label]:.0%} to {now[label]:.0%}."
    if not classes and head.description.task.has_classes and summary_of(head).evidence.corrections:
        said += " The classes' shares were not compared, as the head was updated without --validation."
    if found["drift"]:
        return f"This file differs from the training data. {said} Label some of its rows, for `branchfit update`."
    return f"No drift was found. {said}"
