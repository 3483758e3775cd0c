"""The steps that train any number of heads on one encoder, and the encoder too if the schedule says so."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from branchfit.core.context import Context
from branchfit.core.heads import Fold, Head
from branchfit.core.steps import Batch, Steps
from branchfit.data.batches import length_places
from branchfit.features.pooling import pooled_vectors
from branchfit.features.states import States
from branchfit.fitting.head_groups import HeadGroups, HeadJob
from branchfit.fitting.start import standardise


class HeadSteps(Steps):
    def __init__(self, context: Context, states: States, heads: Sequence[Head]) -> None:
        """`states` are the encoder's own. A fold with an adapter has others."""
        super().__init__(context)
        self.states = states
        self.trained_heads = heads
        self.jobs = [self._job(head, fold) for head in heads for fold in head.folds]
        self.heads = nn.ModuleList(job.readout for job in self.jobs)
        self.head_groups = HeadGroups.on_schedule(self.jobs, self.schedule, context.settings.seed)
        self.steps_per_epoch = self.head_groups.steps_per_epoch
        self.skips_parameters = len(self.head_groups) > 1
        self._states_of = {fold.readout: fold.states for head in heads for fold in head.folds}
        self._groups = [*states.layer_groups(), list(self.heads.parameters())]
        # Pooling cached states is quick. Shared out, it would draw other dropout masks, and so give another model.
        self._pools_every_row = context.settings.caches_states
        self._standardise()

    def _job(self, head: Head, fold: Fold) -> HeadJob:
        plan = head.plan
        documents, targets = head.examples("train", fold.rows)
        places = None
        if self.schedule.like_lengths:
            classes = plan.task.strata([plan.rows["train"].cells[row] for row in fold.rows])
            places = length_places(self.states.lengths[list(documents)].tolist(), classes)
        return HeadJob(fold.readout, plan.task, tuple(documents), targets, places)

    def _standardise(self) -> None:
        self.to(self.context.compute.device).eval()
        if self.schedule.adapter:
            for job in self.jobs:
                standardise([job.readout], self._states_of[job.readout], job.documents)
        else:
            documents = (document for job in self.jobs for document in job.documents)
            standardise([job.readout for job in self.jobs], self.states, documents)

    def layer_groups(self) -> list[list[nn.Parameter]]:
        return self._groups

    def rates(self, step: int) -> list[float]:
        head, *encoder = super().rates(step)
        return [head * self.context.settings.head.rate_scale, *(rate * self.states.rate_scale for rate in encoder)]

    def loss(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """The sum over the heads, with their penalties, and the mean of their tasks' losses."""
        if self._pools_every_row:
            self.reseed(batch, rank=0)
        pooled = [
            (job, rows, vectors)
            for rows, jobs in self.head_groups.step(batch.step)
            for job, vectors in zip(jobs, self._pool(rows, jobs), strict=True)
        ]
        # From here all ranks do the same work, with the same dropout, so that every batch norm agrees.
        self.reseed(batch, rank=None)
        losses = []
        penalties = []
        for job, rows, vectors in pooled:
            logits = job.readout.classify(vectors[:, :-1])
            losses.append(job.task.loss(logits, job.targets[rows].to(logits.device), self.schedule.label_smoothing))
            penalties.append(vectors[:, -1].mean())
        return torch.stack(losses + penalties).sum(), torch.stack(losses).mean()

    def _pool(self, rows: list[int], jobs: list[HeadJob]) -> Sequence[Tensor]:
        """Each job's vectors for all the step's rows. Where the encoder runs, each rank pools only its shard."""
        documents = [jobs[0].documents[row] for row in rows]
        shard = [documents[position] for position in self.ranks.shard(len(rows))]
        self.tokens_seen += int(self.states.lengths[shard].sum())
        readouts = [job.readout for job in jobs]
        states = self._states_of[readouts[0]]
        recompute = self.context.settings.trainer.accumulate_grad_batches > 1
        if self._pools_every_row:
            return pooled_vectors(states, documents, readouts, recompute)
        by_job = pooled_vectors(states, shard, readouts, recompute)
        gathered = self.ranks.all_gather_rows(torch.cat(by_job, 1), len(rows))
        return gathered.split_with_sizes([vectors.shape[1] for vectors in by_job], 1)
