"""A run's headline scores beside its baselines', as the summary and the report show them."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from branchfit.tasks.base import Metrics

_ERRORS = frozenset({"mae", "rmse"})

MEANINGS = {
    "accuracy": "the share of rows that get the right label",
    "macro_f1": "the mean over the classes of F1, which is 1 if a class is always found and never wrongly given",
    "micro_f1": "F1 over all labels together, which is 1 if none is missed and none is wrongly given",
    "average_precision": "how well the probabilities rank a class's rows above the others, where 1 is perfect",
    "r2": "the share of the values' variance that is predicted, where 0 is no better than their mean",
    "mae": "the mean size of an error, in the value's unit",
    "rmse": "the root of the mean squared error, in which large errors count for more",
    "labels_alone/": "this model before it learned from the unlabelled texts",
    "tfidf/": "a linear model on counts of words and their pieces, with no encoder",
    "mean_pool/": "a linear model on the encoder's mean state, with no adapter or attention",
    "majority/": "the same answer for every text",
}
"""A phrase for each headline metric, and for each baseline by the prefix of its metrics."""


class Score(NamedTuple):
    value: float | None
    best: bool
    """No other system does better on this metric."""
    interval: tuple[float, float] | None


def metric_name(key: str) -> str:
    return {"r2": "R²", "mae": "MAE", "rmse": "RMSE"}.get(key, key.replace("_", " ").replace("f1", "F1"))


def better(metric: str) -> str:
    return "lower" if metric in _ERRORS else "higher"


def repeats_notes(metrics: Metrics) -> Iterator[str]:
    for split in ("validation", "test"):
        rows = metrics.get(f"{split}/rows", 0)
        distinct = metrics.get(f"{split}/distinct_rows", rows)
        if distinct < rows:
            yield f"The {rows:,} {split} rows count as {distinct:,} in the intervals, as some (nearly) repeat others."


def score_rows(
    metrics: Metrics, place: str, headline: Sequence[str], baselines: Mapping[str, str]
) -> dict[str, list[Score]]:
    """By system, the model first. `place` starts the keys, as `test` does. `baselines` are titles, by prefix."""
    titles = {"": "this model", **baselines}

    def score(prefix: str, metric: str) -> Score:
        key = f"{prefix}{place}/{metric}"
        if key not in metrics:
            return Score(None, False, None)
        rivals = [metrics[own] for other in titles if (own := f"{other}{place}/{metric}") in metrics]
        interval = (metrics[f"{key}_low"], metrics[f"{key}_high"]) if f"{key}_low" in metrics else None
        return Score(metrics[key], metrics[key] == (min if metric in _ERRORS else max)(rivals), interval)

    rows = {title: [score(prefix, metric) for metric in headline] for prefix, title in titles.items()}
    return {title: row for title, row in rows.items() if any(own.value is not None for own in row)}
