"""A run's history, as plots against the step, and its learning curve."""

import re

from branchfit.reports.plots import Line, Plot
from branchfit.reports.scores import metric_name
from branchfit.run.outcome import History
from branchfit.tasks.base import Metrics


def curves(history: History, score: str, metrics: Metrics) -> list[Plot]:
    """`score` is the validation metric to follow. `metrics` are the saved model's."""
    series: dict[str, list[tuple[float, float]]] = {}
    for row in history:
        for key, value in row.items():
            series.setdefault(key, []).append((row["step"], value))
    saved = {}
    # Rounding, and a hybrid head's linear terms, come after the last step.
    if (followed := f"validation/{score}") in series and followed in metrics:
        series[followed].append(end := (history[-1]["step"], metrics[followed]))
        saved[followed] = Line(f"the saved model ({metrics[followed]:,.3f})", *end)
    panels = (
        ("Loss", "loss", r"(train|validation)/loss"),
        ("Adapter", "loss", r"adapter/loss"),
        ("Validation", metric_name(score), rf"validation/{score}"),
        ("Learning rates", "rate", r"lr/.+"),
        ("Layer mix", "share", r"mix/.+"),
    )
    plots = []
    if "curve/all" in metrics:
        line = Line("mean pooling", [25, 50, 100], [metrics[f"curve/{at}"] for at in ("quarter", "half", "all")])
        note = "If it still rises, more labels should help."
        plots.append(Plot("Learning curve", "% of the labels", metric_name(score), [line], note))
    for title, unit, pattern in panels:
        keys = sorted(key for key in series if re.fullmatch(pattern, key))
        if lines := [Line(key, [step for step, _ in series[key]], [value for _, value in series[key]]) for key in keys]:
            lines += [saved[key] for key in keys if key in saved]
            plots.append(Plot(title, "step", unit, lines, logarithmic=unit == "perplexity"))
    return plots
