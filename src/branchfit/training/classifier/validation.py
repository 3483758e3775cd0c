"""The validation scores of heads that are still training."""

from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean

from torch import Tensor

from branchfit.core.heads import Head, split_logits
from branchfit.data.head_plan import HeadPlan
from branchfit.distributed.ranks import Ranks
from branchfit.tasks.base import Metrics


def validation_scores(heads: Sequence[Head], ranks: Ranks) -> Metrics:
    """Over all ranks' rows. With several heads, their mean."""
    by_key = defaultdict(list)
    logits = split_logits(heads, "validation", ranks)
    for head in heads:
        readout = head.readouts[0]
        for layer, share in zip(readout.selection.layers, readout.join.shares(), strict=False):
            by_key[f"mix/layer_{layer + 1}"].append(share)
        if head.plan.name in logits:
            for name, score in _as_saved(head.plan, logits[head.plan.name]).items():
                by_key[f"validation/{name}"].append(score)
    return {key: fmean(scores) for key, scores in by_key.items()}


def _as_saved(plan: HeadPlan, logits: Tensor) -> Metrics:
    """Its loss, and the scores that a head would have if it were calibrated, given its threshold and saved now."""
    targets = plan.targets["validation"]
    rows = plan.evidence(range(len(targets)))
    scale, shift = plan.task.calibration(logits[rows], targets[rows])
    calibrated = logits * scale + shift
    task = plan.task.tuned(calibrated[rows], targets[rows]) if rows else plan.task
    return task.metrics(calibrated, targets) | {"loss": plan.task.loss(logits, targets).item()}
