"""A classifier's scores in words: how it stands, whether more labels would help, and the one thing to try next."""

from collections.abc import Iterator

from branchfit.reports.scores import metric_name
from branchfit.settings.run import BASELINES, Settings
from branchfit.tasks.base import Metrics, Task

# A gain from doubling the labels that is worth the work.
_WORTHWHILE = 0.01
# With fewer scored rows, a flat curve may be chance.
_ROWS_TO_CALL_IT_FLAT = 100
_NEARLY_PERFECT = 0.97


def advice(settings: Settings, metrics: Metrics) -> Iterator[str]:
    """Sentences, for a summary or a report."""
    if split := next(
        (name for name in ("test", "validation") if f"{name}/{settings.task.headline[0]}" in metrics), None
    ):
        yield from _standing(settings.task, metrics, split)
        yield from _curve(settings.task, metrics)
    if step := _next_step(settings, metrics, split):
        yield f"To improve it: {step}."


def _leads(task: Task, metrics: Metrics, split: str) -> dict[str, float]:
    """The model's over each baseline, by that one's title."""
    key = f"{split}/{task.headline[0]}"
    return {
        title: metrics[key] - metrics[f"{name}/{key}"]
        for name, title in BASELINES.items()
        if f"{name}/{key}" in metrics
    }


def _standing(task: Task, metrics: Metrics, split: str) -> Iterator[str]:
    key, clauses = f"{split}/{task.headline[0]}", []
    reach = (metrics[f"{key}_high"] - metrics[f"{key}_low"]) / 2 if f"{key}_low" in metrics else 0
    leads = _leads(task, metrics, split)
    # Beating a constant answer is news only if the model may not, or if there is nothing else to beat.
    if f"majority/{key}" in metrics and ((lead := metrics[key] - metrics[f"majority/{key}"]) <= reach or not leads):
        leads[task.constant] = lead
    for title, lead in leads.items():
        amount = f"{100 * abs(lead):.1f} points" if task.rates else f"{abs(lead):.3f}"
        if abs(lead) < 5e-4:
            clauses.append(f"is level with {title}")
        elif abs(lead) > reach:
            clauses.append(f"{'beats' if lead > 0 else 'loses to'} {title} by {amount}")
        else:
            clauses.append(f"is {amount} {'ahead of' if lead > 0 else 'behind'} {title}, which may be chance")
    if clauses:
        yield f"On {split} {metric_name(task.headline[0])}, the model {', and '.join(clauses)}."


def _would_gain(metrics: Metrics) -> bool | None:
    """From more labels. None if the rows are too few to tell."""
    if "curve/all" not in metrics:
        return None
    # The last doubling says most of the next, and the one before steadies it.
    slope = (2 * metrics["curve/all"] - metrics["curve/half"] - metrics["curve/quarter"]) / 3
    rises = slope >= _WORTHWHILE and metrics["curve/all"] > metrics["curve/quarter"]
    return True if rises else False if metrics["train/rows"] >= _ROWS_TO_CALL_IT_FLAT else None


def _curve(task: Task, metrics: Metrics) -> Iterator[str]:
    if "curve/all" in metrics:
        verdict = {
            True: "More labels should help",
            False: "More labels are unlikely to help much",
            None: "There are too few labels to tell how much more would help",
        }[_would_gain(metrics)]
        quarter, half, whole = (
            format(metrics[f"curve/{at}"], ".1%" if task.rates else ".3f") for at in ("quarter", "half", "all")
        )
        yield f"{verdict}: mean pooling scores {quarter}, {half} and {whole} with a quarter, a half and all of them."


def _next_step(settings: Settings, metrics: Metrics, split: str | None) -> str | None:
    data, task = settings.data, settings.task
    if data.uses_sample:
        return None
    if not metrics.get("train/rows"):
        return "label a few texts of each class, which also gives a score"
    if settings.pretrained == "bundled" and not settings.head.has_linear_terms:
        return "run `branchfit fit` on the same file, since the bundled encoder knows little but English film reviews"
    if not split:
        return None
    if not settings.head.has_linear_terms:
        return (
            "add experiment=auto, whose head has the baselines' strengths too"
            if min(_leads(task, metrics, split).values(), default=0) < 0
            else None
        )
    if metrics[f"{split}/{task.headline[0]}"] >= _NEARLY_PERFECT and metrics[f"{split}/rows"] >= _ROWS_TO_CALL_IT_FLAT:
        return None
    if _would_gain(metrics) is not False:
        return f"label another {metrics['train/rows']:,} rows"
    return "look in report.html at the worst mistakes, for wrong labels and for classes that overlap"
