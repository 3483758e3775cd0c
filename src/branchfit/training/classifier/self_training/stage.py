"""`stage=classifier` with unlabelled text: the texts, the teacher, and the check that they helped."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor
from torch.nn import functional

from branchfit.console import log
from branchfit.core.steps import Steps
from branchfit.distributed.stop_signal import StopSignal
from branchfit.errors import BranchFitError
from branchfit.evaluation.metrics import plain_scores
from branchfit.features.states import States
from branchfit.fitting.pseudo_labels import draw_pool
from branchfit.nn.adapter import Adapter
from branchfit.nn.readout import Readout
from branchfit.run.outcome import History, Outcome
from branchfit.settings.run import LABELS_ALONE
from branchfit.tasks.base import Metrics
from branchfit.text.tokenizer import Document
from branchfit.training.classifier.self_training.module import SelfTrainingModule
from branchfit.training.classifier.self_training.teacher import Teacher
from branchfit.training.classifier.stage import ClassifierStage


def no_worse(losses: Tensor, reference: Tensor, tolerance: float) -> bool:
    """Whether the rows' losses rose by at most `tolerance` standard errors of their paired differences."""
    rises = losses - reference
    error = rises.std() * len(rises) ** 0.5 if len(rises) > 1 else 0
    return bool(rises.sum() <= tolerance * error)


class SelfTrainingStage(ClassifierStage):
    roles = (*ClassifierStage.roles, "unlabelled")
    _module: SelfTrainingModule

    def _further_documents(self) -> list[Document]:
        own, (self._plan,) = self.settings.self_training, self._plans.heads
        if "unlabelled" not in self.inputs.sources:
            raise BranchFitError("self_training needs text to learn from: give data.unlabelled=FILE")
        self._pool = draw_pool(self.inputs.documents("unlabelled"), self._plans.repeat_keys(), own.rows)
        if not self._pool:
            raise BranchFitError("every text of data.unlabelled is blank, excluded or labelled already: give others")
        log.info(f"unlabelled: {len(self._pool):,} texts")
        self._teacher = Teacher(own.teacher) if own.teacher else None
        self._teaching = self._teacher and self._teacher.head_for(self._plan, len(self.settings.data.text))
        return self._pool

    def modules(self, stop_signal: StopSignal, scratch: Path) -> Iterator[Steps]:
        self._taught: Tensor | None = None
        if self._teacher and self._teaching:
            log.info("The teacher labels the texts")
            self._taught = self._teacher.logits(self._teaching, self._pool, self.context, stop_signal)
        return super().modules(stop_signal, scratch)

    def _new_module(
        self, states: States, readouts: dict[str, list[Readout]], adapted: dict[Adapter | None, States]
    ) -> SelfTrainingModule:
        pool = range(len(self._plans.documents), len(self._corpus))
        return SelfTrainingModule(
            self.context, states, self._plan, readouts[self._plan.name], adapted, pool, self._taught
        )

    def _finish_heads(self) -> None:
        """Calibrate the head from before the rounds and the one from after, and keep the better on held-out rows."""
        plan, untuned = self._plan, self._plan.task
        self._part_weights = self._module.complete_heads(self._module.current_jobs())
        self._module.swap_heads()
        self._calibrate()
        alone, task_alone = {split: self._logits(split).get(plan.name) for split in ("validation", "test")}, plan.task
        self._alone = self._scores("validation", alone["validation"]) | self._scores("test", alone["test"])
        before = self._held_out_losses(alone["validation"])
        self._module.swap_heads()
        plan.task = untuned
        self._calibrate()
        after = self._held_out_losses(self._logits("validation").get(plan.name))
        # Ranks on unlike hardware might differ by a rounding.
        self._kept = self.context.ranks.all_gather(no_worse(after, before, self.settings.self_training.tolerance))[0]
        losses = f"validation loss {before.mean():.3f} without it, {after.mean():.3f} with it"
        self._warnings = []
        if not self._kept:
            self._module.swap_heads()
            plan.task, self._part_weights = task_alone, {}
            self._warnings.append(
                f"the unlabelled text did not help ({losses}), so the head from the labels alone is kept"
            )
        elif not no_worse(after, before, 0):
            self._warnings.append(
                f"the unlabelled text may not have helped ({losses}). That is within self_training.tolerance, "
                "so the head that learned from it is kept"
            )
        elif "validation" not in plan.rows:
            self._warnings.append("nothing checked that the unlabelled text helped: set data.holdout above 0")
        if self._kept and self._teacher and plan.folds:
            self._warnings.append("if the teacher learned these labelled rows, cross-validation flatters this model")
        for warning in self._warnings:
            log.warning(warning)

    def _held_out_losses(self, logits: Tensor | None) -> Tensor:
        plan = self._plan
        if logits is None:
            return torch.zeros(0)
        known = (targets := plan.targets["validation"]) < len(plan.task.labels)
        return functional.cross_entropy(logits[known], targets[known], reduction="none")

    def _scores(self, split: str, logits: Tensor | None) -> Metrics:
        plan = self._plan
        if logits is None:
            return {}
        scores = plain_scores(plan.task, logits, plan.targets[split])
        return {f"{split}/{name}": score for name, score in scores.items()}

    def score(self, folder: Path, history: History) -> Outcome:
        outcome = super().score(folder, history)
        metrics = {f"{LABELS_ALONE}/{key}": score for key, score in self._alone.items()}
        metrics |= {"unlabelled/rows": len(self._pool), "unlabelled/kept": int(self._kept)}
        return replace(outcome, metrics=outcome.metrics | metrics, warnings=outcome.warnings + self._warnings)
