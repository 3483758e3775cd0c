"""The module of `stage=classifier`: any number of heads on one encoder."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from statistics import fmean

import torch
from torch import Tensor, nn

from branchfit.core.context import Context
from branchfit.core.steps import Batch, Steps
from branchfit.data.batches import length_places
from branchfit.data.head_plan import HeadPlan
from branchfit.features.pooling import pooled_vectors
from branchfit.features.states import States
from branchfit.fitting.examples import Examples
from branchfit.fitting.head_groups import HeadGroups, HeadJob
from branchfit.fitting.loss import PooledRows, heads_loss
from branchfit.fitting.parts.hybrid import Member, complete
from branchfit.fitting.parts.new_classes import Reader, add_classes
from branchfit.fitting.start import standardise
from branchfit.fitting.summary import summarise
from branchfit.nn.adapter import Adapter
from branchfit.nn.readout import Readout
from branchfit.nn.summary import Summary
from branchfit.tasks.base import Classes, Metrics
from branchfit.training.states import shared_logits


class ClassifierModule(Steps):
    def __init__(
        self,
        context: Context,
        states: States,
        plans: Sequence[HeadPlan],
        readouts: dict[str, list[Readout]],
        adapted: Mapping[Adapter | None, States],
    ) -> None:
        """Each head has the readout that is saved, then one for each fold. Those with an adapter read `adapted`."""
        super().__init__(context)
        self.device = context.compute.device
        self.states, self._adapted, self._plans, self.readouts = states, adapted, plans, readouts
        self.jobs = jobs = [
            self._job(plan, readout, rows)
            for plan in plans
            for readout, rows in zip(readouts[plan.name], plan.training_rows, strict=True)
        ]
        self.heads = nn.ModuleList(job.readout for job in jobs)
        self.head_groups = HeadGroups.on_schedule(jobs, self.schedule, context.settings.seed)
        self.steps_per_epoch = self.head_groups.steps_per_epoch
        self.skips_parameters = len(self.head_groups) > 1
        self._groups = [*self.states.layer_groups(), list(self.heads.parameters())]

    def states_of(self, readout: Readout) -> States:
        return self._adapted.get(readout.selection.adapter, self.states)

    def _job(self, plan: HeadPlan, readout: Readout, rows: list[int]) -> HeadJob:
        documents, places = [plan.documents["train"][row] for row in rows], None
        if self.schedule.like_lengths:
            classes = plan.task.strata([plan.rows["train"].cells[row] for row in rows])
            places = length_places(self.states.lengths[documents].tolist(), classes)
        return HeadJob(readout, plan.task, tuple(documents), plan.targets["train"][rows], places)

    def complete_heads(self, jobs: Sequence[HeadJob], weigh: bool = True) -> dict[str, Tensor]:
        """Solve for hybrid heads' linear terms on the rows of `jobs`. Gives each head's weights of its parts.

        Without `weigh`, no held-out label has a say in those.
        """
        self.to(self.device).eval()
        train, weights = {job.readout: Examples(job.documents, job.targets) for job in jobs}, {}
        for plan in self._plans if self.jobs[0].readout.terms else ():
            held_out = self._held_out(plan, plan.evidence) if weigh else {}
            members = [
                Member(readout, self.states_of(readout), train[readout], held_out.get(readout), plan.names)
                for readout in self.readouts[plan.name]
            ]
            weights[plan.name] = complete(members, plan.task)
        return weights

    def add_classes_from_names(self, plan: HeadPlan) -> None:
        """To a calibrated head, and to its plan's task and targets."""
        self.to(self.device).eval()
        readouts = self.readouts[plan.name]
        judged = {readout: rows.documents for readout, rows in self._held_out(plan, plan.evidence).items()}
        judged = judged or {readouts[0]: plan.documents["train"]}
        readers = [Reader(readout, self.states_of(readout), judged.get(readout, ())) for readout in readouts]
        assert isinstance(plan.task, Classes)
        plan.task = plan.task.with_labels(list(plan.from_names))
        plan.targets = {split: plan.task.targets(rows.cells) for split, rows in plan.rows.items()}
        self.readouts[plan.name] = add_classes(readers, plan.task, plan.name_documents)

    def summary(self, plan: HeadPlan) -> Summary:
        """Of a finished head. It needs no other rank."""
        self.to(self.device).eval()
        held_out, documents = self._held_out(plan, plan.fair), plan.documents["train"]
        members = [
            (
                readout,
                self.states_of(readout),
                Examples([documents[at] for at in rows], plan.targets["train"][rows]),
                held_out.get(readout),
            )
            for readout, rows in zip(self.readouts[plan.name], plan.training_rows, strict=True)
        ]
        scorers = self._scorers(plan, "validation")
        groups = {readout: [plan.repeats["validation"][row] for row in plan.fair(rows)] for readout, rows in scorers}
        return summarise(plan.task, members, self.states, groups)

    def _held_out(self, plan: HeadPlan, choose: Callable[[Sequence[int]], list[int]]) -> dict[Readout, Examples]:
        return {
            readout: Examples([plan.documents["validation"][row] for row in chosen], plan.targets["validation"][chosen])
            for readout, rows in self._scorers(plan, "validation")
            if (chosen := choose(rows))
        }

    def layer_groups(self) -> list[list[nn.Parameter]]:
        return self._groups

    def rates(self, step: int) -> list[float]:
        head, *encoder = super().rates(step)
        return [head * self.context.settings.head.rate_scale, *(rate * self.states.rate_scale for rate in encoder)]

    def standardise(self) -> None:
        self.to(self.device).eval()
        if self._adapted:
            for job in self.jobs:
                standardise([job.readout], self.states_of(job.readout), job.documents)
        else:
            train = (document for plan in self._plans for document in plan.documents["train"])
            standardise([job.readout for job in self.jobs], self.states, train)

    def loss(self, batch: Batch) -> tuple[Tensor, Tensor]:
        pooled = [
            PooledRows(job, rows, vectors)
            for rows, jobs in self.head_groups.step(batch.step)
            for job, vectors in zip(jobs, self._pool_step(rows, jobs), strict=True)
        ]
        # From here all ranks do the same work, with the same dropout, so that every batch norm agrees.
        self.reseed(batch, rank=None)
        return heads_loss(pooled, self.schedule.label_smoothing)

    def _pool_step(self, rows: list[int], jobs: list[HeadJob]) -> Sequence[Tensor]:
        """Each job's vectors for all the step's rows, of which this rank pools its shard."""
        own = [jobs[0].documents[rows[position]] for position in self.ranks.shard(len(rows))]
        self.tokens_seen += int(self.states.lengths[own].sum())
        recompute = self.context.settings.trainer.accumulate_grad_batches > 1
        vectors = pooled_vectors(self.states_of(jobs[0].readout), own, [job.readout for job in jobs], recompute)
        gathered = self.ranks.all_gather_rows(torch.cat(vectors, 1), len(rows))
        return gathered.split_with_sizes([own.shape[1] for own in vectors], 1)

    def logits(self, split: str) -> dict[str, Tensor]:
        """By head, for each row of the split, once, on every rank. Heads with the same rows read them together."""
        logits: dict[str, Tensor] = {}
        readers: dict[tuple[States, tuple[int, ...]], list[tuple[Readout, Tensor, Sequence[int]]]] = defaultdict(list)
        for plan in self._plans:
            for readout, rows in self._scorers(plan, split):
                documents = plan.documents[split]
                result = logits.setdefault(plan.name, torch.zeros(len(documents), len(plan.task.labels)))
                readers[self.states_of(readout), tuple(documents[at] for at in rows)].append((readout, result, rows))
        for (states, shared), own in readers.items():
            found = shared_logits(states, shared, [readout for readout, _, _ in own], self.ranks)
            for (_, result, rows), theirs in zip(own, found, strict=True):
                result[list(rows)] = theirs
        return logits

    def _scorers(self, plan: HeadPlan, split: str) -> list[tuple[Readout, Sequence[int]]]:
        """Which readout scores which of the split's rows."""
        saved, *of_folds = self.readouts[plan.name]
        if split == "validation" and plan.folds:
            return list(zip(of_folds, plan.folds, strict=True))
        return [(saved, range(len(plan.documents[split])))] if split in plan.documents else []

    def validate(self) -> Metrics:
        """With several heads, their mean."""
        scores, logits = defaultdict(list), self.logits("validation")
        for plan in self._plans:
            readout = self.readouts[plan.name][0]
            for layer, share in zip(readout.selection.layers, readout.join.shares(), strict=False):
                scores[f"mix/layer_{layer + 1}"].append(share)
            if plan.name in logits:
                own, targets = logits[plan.name], plan.targets["validation"]
                for name, score in (_as_saved(plan, own) | {"loss": plan.task.loss(own, targets).item()}).items():
                    scores[f"validation/{name}"].append(score)
        return {key: fmean(values) for key, values in scores.items()}


def _as_saved(plan: HeadPlan, logits: Tensor) -> Metrics:
    """The validation scores that a head would have if it were calibrated, given its threshold and saved now."""
    task, targets = plan.task, plan.targets["validation"]
    rows = plan.evidence(range(len(targets)))
    scale, shift = task.calibration(logits[rows], targets[rows])
    logits = logits * scale + shift
    return (task.tuned(logits[rows], targets[rows]) if rows else task).metrics(logits, targets)
