"""A classifier run's `metrics.json`: each head's scores beside its baselines, and their means."""

from collections import defaultdict
from collections.abc import Callable, Sequence

from torch import Tensor

from branchfit.tasks.base import Metrics, mean_over_heads
from branchfit.tasks.intervals import MOST_HEADS, with_intervals
from branchfit.training.head_plan import HeadPlan, HeadPlans


class Scorecard:
    def __init__(self, plans: HeadPlans, baselines: Sequence[str], means: Callable[[Sequence[int]], Tensor]) -> None:
        # scikit-learn takes a second to import, which only this stage's end need spend.
        from branchfit.training.baselines import MeanPool, Tfidf

        known = {"tfidf": Tfidf(), "mean_pool": MeanPool(means)}
        self._plans, self._baselines = plans, {name: known[name] for name in baselines}
        self._scores: dict[str, dict[str, Metrics]] = defaultdict(dict)
        """By the key's start, such as `tfidf/test`, then by head."""
        self._useless: dict[str, str] = {}

    def add(self, plan: HeadPlan, logits: dict[str, Tensor]) -> None:
        task = plan.task
        found: dict[str, Metrics] = {split: {"rows": len(rows)} for split, rows in plan.rows.items()}
        plain = task.unweighted()
        for split, own in logits.items():
            targets = plan.targets[split]
            few = len(self._plans.heads) <= MOST_HEADS
            found[split] |= with_intervals(task, own, targets) if few else task.metrics(own, targets)
            found[split]["loss"] = plain.loss(own, targets).item()
            constant = task.constant_logits(plan.targets["train"]).expand(len(targets), -1)
            found[f"majority/{split}"] = plain.untuned().metrics(constant, targets)
        for name, baseline in self._baselines.items() if logits else ():
            tuned, theirs = baseline.logits(plan, list(logits))
            found |= {f"{name}/{split}": tuned.metrics(own, plan.targets[split]) for split, own in theirs.items()}
        for prefix, scores in found.items():
            self._scores[prefix][plan.name] = scores
        for split in list(logits)[-1:]:
            majority = found[f"majority/{split}"]
            lost = [name for name in task.contested if name in majority and found[split][name] <= majority[name]]
            if lost:
                self._useless[plan.name] = f"{split} {' or '.join(lost)}"

    def metrics(self) -> Metrics:
        metrics: Metrics = {}
        named, grouped = self._plans.named, self._plans.heads[0].group is not None
        for prefix, by_head in self._scores.items():
            overall = mean_over_heads(by_head.values(), grouped) if named else next(iter(by_head.values()))
            metrics |= {f"{prefix}/{name}": score for name, score in overall.items()}
        if named:
            metrics |= {"heads/trained": len(self._plans.heads), "heads/skipped": len(self._plans.skipped)}
            for prefix, by_head in self._scores.items():
                metrics |= {f"{prefix}/{head}/{name}": own[name] for head, own in by_head.items() for name in own}
        if folds := len(self._plans.heads[0].folds):
            metrics["validation/folds"] = folds
        return metrics

    def warnings(self) -> list[str]:
        if not self._useless:
            return []
        names, scores = list(self._useless), next(iter(self._useless.values()))
        who = "the model"
        if self._plans.named:
            who = f"the head {names[0]!r}" + (f", like {len(names) - 1:,} more," if names[1:] else "")
        return [
            f"{who} does not beat {self._plans.heads[0].task.constant} on {scores}: check the labels, "
            "label more rows, or try another encoder or more schedule.epochs"
        ]
