"""A classifier's charts and tables, as W&B objects. Each is bounded, whatever the number of classes and heads."""

from collections import defaultdict
from typing import Any

import numpy as np
import wandb

from branchfit.reports.diagnosis import diagnose
from branchfit.run.outcome import Outcome, Scored
from branchfit.tasks.base import Metrics
from branchfit.tracking.wandb.privacy import MetricNames, split_by_head

CONFUSION_MATRIX = "wandb/confusion_matrix/v1", {name: name for name in ("Actual", "Predicted", "nPredictions")}
PR_CURVES = "wandb/area-under-curve/v0", {"x": "recall", "y": "precision", "class": "class"}
"""W&B's name for each chart, and the columns that it reads."""

# W&B's charts draw at most 10,000 rows of a table.
_HEADS, _CURVES, _CHARACTERS = 10, 20, 2000


def charts(outcome: Outcome, names: MetricNames, with_text: bool) -> dict[str, Any]:
    heads = list(dict.fromkeys(scored.head for scored in outcome.scored))
    drawn = _scores_by_head(outcome.metrics, names)
    for scored in outcome.scored:
        if scored.head in heads[:_HEADS]:
            place = f"{scored.split}/{names.head(scored.head)}" if heads[1:] else scored.split
            by_key = _charts(scored, place, names.private, with_text)
            drawn |= {f"{place}/{key}": chart for key, chart in by_key.items()}
    return drawn


def _charts(scored: Scored, place: str, private: bool, with_text: bool) -> dict[str, Any]:
    diagnosis, drawn = diagnose(scored), {}
    shown = {label: f"class {index}" if private else label for index, label in enumerate(scored.task.labels)}
    rows: list[list[Any]]
    if confusion := diagnosis.confusion:
        names = [*map(shown.get, confusion.labels), "(other)"]
        rows = [[names[true], names[chosen], int(count)] for (true, chosen), count in np.ndenumerate(confusion.counts)]
        drawn["confusion_matrix"] = _chart(CONFUSION_MATRIX, rows, {"title": f"Confusion matrix: {place}"})
    if diagnosis.classes:
        rows = [
            [recall, precision, shown[score.label]]
            for score in sorted(diagnosis.classes, key=lambda score: -score.rows)[:_CURVES]
            for recall, precision in np.column_stack([score.curve.x, score.curve.y])[::-1].tolist()
        ]
        titles = {"title": f"Precision and recall: {place}", "x-axis-title": "Recall", "y-axis-title": "Precision"}
        drawn["pr_curves"] = _chart(PR_CURVES, rows, titles)
    if with_text:
        rows = [
            [rank, " | ".join(scored.rows.documents[mistake.row])[:_CHARACTERS], mistake.truth, mistake.decided]
            for rank, mistake in enumerate(diagnosis.mistakes, 1)
        ]
        drawn["mistakes"] = wandb.Table(["rank", "text", "truth", "predicted"], rows)
    return drawn


def _scores_by_head(metrics: Metrics, names: MetricNames) -> dict[str, Any]:
    scores: dict[str, Metrics] = defaultdict(dict)
    for key, value in metrics.items():
        if parts := split_by_head(key):
            split, head, metric = parts
            scores[names.head(head)][f"{split}/{metric}"] = value
    columns = list(dict.fromkeys(key for own in scores.values() for key in own))
    rows = [[head, *map(own.get, columns)] for head, own in scores.items()]
    return {"heads": wandb.Table(["head", *columns], rows)} if rows else {}


def _chart(kind: tuple[str, dict[str, str]], rows: list[list[Any]], titles: dict[str, str]) -> Any:
    name, fields = kind
    return wandb.plot_table(name, wandb.Table(list(fields.values()), rows), fields, titles)
