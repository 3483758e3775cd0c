"""A run's predictions for its validation rows, each from a head that did not learn that row."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from branchfit.data.inputs import DataSettings
from branchfit.files import atomic
from branchfit.run.outcome import Scored

FILE_NAME = "validation.jsonl"
_MOST_PROBABILITIES = 100


class Predicted(NamedTuple):
    position: int
    """Among the scored rows."""
    row: int
    label: Any
    predicted: Any
    doubt: float


def predicted_rows(scored: Scored) -> list[Predicted]:
    """In the file's order."""
    task, rows = scored.task, scored.rows
    labels = rows.cells if task.has_classes else list(map(float, map(str, rows.cells)))
    columns = zip(
        rows.numbers,
        labels,
        task.decide(scored.logits),
        task.doubts(scored.logits, scored.targets).tolist(),
        strict=True,
    )
    return sorted((Predicted(position, *own) for position, own in enumerate(columns)), key=lambda own: own.row)


def write_predictions(folder: Path, scored: Sequence[Scored], data: DataSettings) -> None:
    origin = {"model_labelled_by": data.labelled_by} if data.validates_on_model_labels else {}
    if held_out := [own for own in scored if own.split == "validation"]:
        lines = (line | origin for own in held_out for line in _lines(own))
        with atomic(folder / FILE_NAME) as scratch, scratch.open("w", encoding="utf-8") as file:
            file.writelines(json.dumps(line, ensure_ascii=False) + "\n" for line in lines)


def _lines(scored: Scored) -> Iterator[dict[str, Any]]:
    task = scored.task
    for position, row, label, predicted, doubt in predicted_rows(scored):
        line = {"row": row, "head": scored.head, "label": label, "predicted": predicted, "doubt": round(doubt, 6)}
        if task.has_classes:
            chances, classes = task.probabilities(scored.logits[position]).topk(
                min(len(task.labels), _MOST_PROBABILITIES)
            )
            line["probabilities"] = {
                task.labels[at]: round(own, 6) for at, own in zip(classes.tolist(), chances.tolist(), strict=True)
            }
        yield line
