"""A run's headline scores beside its baselines', as the summary and the report show them."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from branchfit.tasks.base import Metrics

_ERRORS = frozenset({"mae", "rmse"})


class Score(NamedTuple):
    value: float | None
    best: bool
    """No other system does better on this metric."""
    interval: tuple[float, float] | None


def metric_name(key: str) -> str:
    return {"r2": "R²", "mae": "MAE", "rmse": "RMSE"}.get(key, key.replace("_", " ").replace("f1", "F1"))


def better(metric: str) -> str:
    return "lower" if metric in _ERRORS else "higher"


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
