"""A classifier run's `metrics.json`: each head's scores beside its baselines, and their means."""

from collections import defaultdict
from collections.abc import Callable, Sequence

from torch import Tensor

from branchfit.data.head_plan import HeadPlan
from branchfit.evaluation.constant import constant_scores
from branchfit.evaluation.metrics import head_scores, keyed
from branchfit.tasks.base import Metrics


class Evaluator:
    def __init__(
        self, plans: Sequence[HeadPlan], named: bool, baselines: Sequence[str], means: Callable[[Sequence[int]], Tensor]
    ) -> None:
        """With `named`, metrics carry their head's name. `means` gives the mean states of the run's documents."""
        # scikit-learn takes a second to import, which only this stage's end need spend.
        from branchfit.evaluation.baselines import MeanPool, Tfidf

        known = {"tfidf": Tfidf(), "mean_pool": MeanPool(means)}
        self._plans, self._named, self._baselines = plans, named, {name: known[name] for name in baselines}
        self._scores: dict[str, dict[str, Metrics]] = defaultdict(dict)
        """By the key's start, such as `tfidf/test`, then by head."""
        self._useless: dict[str, str] = {}

    def add(self, plan: HeadPlan, logits: dict[str, Tensor]) -> None:
        task = plan.task
        found: dict[str, Metrics] = {split: {"rows": len(rows)} for split, rows in plan.rows.items()}
        for split, own in logits.items():
            targets = plan.targets[split]
            found[split] = head_scores(task, own, targets, len(self._plans))
            found[f"majority/{split}"] = constant_scores(task, plan.targets["train"], targets)
        for name, baseline in self._baselines.items() if logits else ():
            # The quickest model on the same encoder shows whether more labels would help.
            tuned, theirs, curve = baseline.fit(plan, list(logits), curve=name == "mean_pool" and not self._named)
            found |= {"curve": curve} if curve else {}
            found |= {f"{name}/{split}": tuned.metrics(own, plan.targets[split]) for split, own in theirs.items()}
        for prefix, scores in found.items():
            self._scores[prefix][plan.name] = scores
        for split in list(logits)[-1:]:
            majority = found[f"majority/{split}"]
            lost = [name for name in task.contested if name in majority and found[split][name] <= majority[name]]
            if lost:
                self._useless[plan.name] = f"{split} {' or '.join(lost)}"

    def metrics(self) -> Metrics:
        first = self._plans[0]
        metrics = keyed(self._scores, self._named, grouped=first.group is not None)
        return metrics | ({"validation/folds": len(first.folds)} if first.folds else {})

    def warnings(self) -> list[str]:
        if not self._useless:
            return []
        names, scores = list(self._useless), next(iter(self._useless.values()))
        who = "the model"
        if self._named:
            who = f"the head {names[0]!r}" + (f", like {len(names) - 1:,} more," if names[1:] else "")
        return [
            f"{who} does not beat {self._plans[0].task.constant} on {scores}: check the labels, "
            "label more rows, or try another encoder or more schedule.epochs"
        ]
