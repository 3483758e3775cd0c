"""The metrics of some heads, keyed as in `metrics.json`, for a run and for `branchfit evaluate` alike."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from statistics import fmean

from torch import Tensor

from branchfit.evaluation.intervals import with_intervals
from branchfit.tasks.base import Metrics, Task

# Intervals take about a second a head.
_MOST_HEADS_WITH_INTERVALS = 20


def plain_scores(task: Task, logits: Tensor, targets: Tensor) -> Metrics:
    """Of calibrated logits, whose loss has no class weights."""
    return task.metrics(logits, targets) | {"loss": task.unweighted().loss(logits, targets).item()}


def head_scores(
    task: Task, logits: Tensor, targets: Tensor, heads: int, groups: Sequence[int] | None = None, folds: int = 0
) -> Metrics:
    """One head's, of the `heads` that are scored together. `groups` and `folds` are as in `with_intervals`."""
    groups = groups or range(len(targets))
    scores = {"rows": len(targets), "distinct_rows": len(set(groups)), **plain_scores(task, logits, targets)}
    if heads <= _MOST_HEADS_WITH_INTERVALS:
        scores |= with_intervals(task, logits, targets, groups, folds)
    return scores


def keyed(scores: Mapping[str, Mapping[str, Metrics]], named: bool, grouped: bool) -> Metrics:
    """`scores` is by the key's start, such as `tfidf/test`, then by head. `named` adds each head's own."""
    metrics: Metrics = {}
    for prefix, by_head in scores.items():
        overall = _mean_over_heads(by_head.values(), grouped) if len(by_head) > 1 else next(iter(by_head.values()))
        metrics |= {f"{prefix}/{name}": score for name, score in overall.items()}
    for prefix, by_head in scores.items() if named else ():
        metrics |= {f"{prefix}/{head}/{name}": own[name] for head, own in by_head.items() for name in own}
    return metrics


def _mean_over_heads(heads: Iterable[Metrics], grouped: bool) -> Metrics:
    """Without the intervals, which do not average. Groups have rows of their own, and label columns share theirs."""
    values = defaultdict(list)
    for scores in heads:
        for name, score in scores.items():
            values[name].append(score)
    means = {name: fmean(own) for name, own in values.items() if not name.endswith(("_low", "_high"))}
    total = sum if grouped else max
    return means | {name: total(values[name]) for name in ("rows", "distinct_rows") if name in values}
