"""A run's history, as plots against the step."""

import re

from branchfit.reports.plots import Line, Plot
from branchfit.run.outcome import History


def curves(history: History, score: str) -> list[Plot]:
    """`score` is the validation metric to follow."""
    series: dict[str, list[tuple[float, float]]] = {}
    for row in history:
        for key, value in row.items():
            series.setdefault(key, []).append((row["step"], value))
    panels = (
        ("Loss", "loss", r"(train|validation)/loss"),
        ("Validation", metric_name(score), rf"validation/{score}"),
        ("Learning rates", "rate", r"lr/.+"),
        ("Layer mix", "share", r"mix/.+"),
    )
    plots = []
    for title, unit, pattern in panels:
        keys = sorted(key for key in series if re.fullmatch(pattern, key))
        if lines := [Line(key, [step for step, _ in series[key]], [value for _, value in series[key]]) for key in keys]:
            plots.append(Plot(title, "step", unit, lines, logarithmic=unit == "perplexity"))
    return plots


def metric_name(key: str) -> str:
    return {"r2": "R²", "mae": "MAE", "rmse": "RMSE"}.get(key, key.replace("_", " ").replace("f1", "F1"))
