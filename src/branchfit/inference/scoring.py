"""Predictions and scores for the rows of a file."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from branchfit.console import log
from branchfit.data.labelled import read_labelled
from branchfit.data.records import Source
from branchfit.data.rows import Row, Rows, chunks
from branchfit.errors import BranchFitError
from branchfit.inference.model import Model
from branchfit.store.head import SavedHead
from branchfit.tasks.base import Metrics


def predict_rows(
    model: Model, heads: Mapping[str, SavedHead], source: Source, text: Sequence[str] | None
) -> Iterator[tuple[Row, dict[str, Any]]]:
    """Streamed in chunks, so that memory does not grow with the file."""
    for rows in chunks(Rows(source, text_columns(heads, text)), lambda row: row.document):
        logits = model.logits([row.document for row in rows], heads)
        by_head = [head.description.task.predictions(logits[name]) for name, head in heads.items()]
        for row, *predictions in zip(rows, *by_head, strict=True):
            yield row, {"heads": dict(zip(heads, predictions, strict=True))} if len(heads) > 1 else predictions[0]


def evaluate_rows(
    model: Model, heads: Mapping[str, SavedHead], source: Source, text: Sequence[str] | None, label: str | None
) -> Metrics:
    """Keyed as in a run's `metrics.json`."""
    metrics: Metrics = {}
    for name, head in heads.items():
        task = head.description.task
        rows = read_labelled(
            Rows(source, text_columns({name: head}, text), [label] if label else head.description.label)
        )
        targets = task.targets(rows.cells)
        if warning := task.unseen_labels(rows.cells):
            log.warning(warning)
        logits = torch.cat([model.logits(part, {name: head})[name] for part in chunks(rows.documents, lambda d: d)])
        prefix = f"test/{name}" if len(heads) > 1 else "test"
        metrics |= {
            f"{prefix}/{key}": value for key, value in (task.metrics(logits, targets) | {"rows": len(rows)}).items()
        }
    return metrics


def text_columns(heads: Mapping[str, SavedHead], given: Sequence[str] | None) -> Sequence[str]:
    trained = {head.description.text for head in heads.values()}
    if given and {len(columns) for columns in trained} != {len(given)}:
        raise BranchFitError(f"the model reads the columns {', '.join(min(trained))}: give --text once for each")
    if not given and len(trained) > 1:
        raise BranchFitError("these heads were trained on different text columns: name the one to read with --text")
    return given or trained.pop()
