"""The module that trains a run's adapters, one after another."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from branchfit.core.context import Context
from branchfit.core.steps import Batch, Steps
from branchfit.features.pooling import mean_vectors, side_by_side
from branchfit.features.states import LiveStates, States
from branchfit.fitting.adapter import AdapterJob, adapter_schedule
from branchfit.fitting.phases import Phase
from branchfit.fitting.schedule import AdapterSpec
from branchfit.nn.encoders.base import Encoder, LayerSelection
from branchfit.tasks.base import Metrics
from branchfit.text.tokenizer import Ids


class AdapterModule(Steps):
    title = "Training the adapter"

    def __init__(
        self,
        context: Context,
        spec: AdapterSpec,
        jobs: Sequence[AdapterJob],
        encoder: Encoder,
        selection: LayerSelection,
        frozen: States,
    ) -> None:
        """`frozen` holds the jobs' documents, as the encoder reads them without an adapter."""
        super().__init__(context)
        self.device = context.compute.device
        self.schedule, self._most_tokens, self._selection = adapter_schedule(spec), spec.tokens, selection
        self.adapters = nn.ModuleList(job.adapter for job in jobs)
        # In a tuple, so that they are not checkpointed, and the encoder stays in eval mode.
        self._sources = (encoder, frozen)
        self._jobs, start = {}, 0
        for job in jobs:
            self._jobs[Phase(range(start, start + len(job.batches)), 1, spec.lr)] = job
            start += len(job.batches)
        self.steps_per_epoch, self.phase = start, next(iter(self._jobs))
        self._bank, self._banked_from = torch.zeros(0), -1

    def phases(self) -> list[Phase]:
        return list(self._jobs)

    def layer_groups(self) -> list[list[nn.Parameter]]:
        return [list(self._jobs[self.phase].adapter.parameters())]

    def enter(self, phase: Phase) -> None:
        super().enter(phase)
        (encoder, frozen), job = self._sources, self._jobs[phase]
        if self._banked_from != phase.steps.start:
            self._bank, self._banked_from = mean_vectors(frozen, job.documents, side_by_side), phase.steps.start
        tokens = [_opening(frozen.tokens[index], self._most_tokens) for index in job.documents]
        selection = self._selection._replace(adapter=job.adapter)
        self._live = (LiveStates(tokens, encoder, [selection], self.context.compute, frozen.token_budget),)

    def loss(self, batch: Batch) -> tuple[Tensor, Tensor]:
        job, (live,) = self._jobs[self.phase], self._live
        rows = job.batches[batch.step - self.phase.steps.start]
        own = [rows[position] for position in self.ranks.shard(len(rows))]
        self.tokens_seen += int(live.lengths[own].sum())
        # A rank with no row of its own must still give every weight a gradient.
        means = mean_vectors(live, own or rows[:1], side_by_side)[: len(own)]
        loss, self._bank = job.loss(rows, self.ranks.all_gather_rows(means, len(rows)), self._bank.to(self.device))
        return loss, loss

    def describe_loss(self, loss: float) -> Metrics:
        return {"adapter/loss": loss}

    def describe_rates(self, step: int) -> Metrics:
        return {"lr/adapter": self.rates(step)[0]}

    def carried_state(self) -> dict[str, Tensor]:
        return {"bank": self._bank, "banked_from": torch.tensor(self._banked_from)}

    def load_carried_state(self, state: dict[str, Tensor]) -> None:
        self._bank, self._banked_from = state["bank"], int(state["banked_from"])


def _opening(ids: Ids, tokens: int) -> Ids:
    """With the last token, which is the closing marker where there is one."""
    return ids if len(ids) <= tokens else np.concatenate([ids[: tokens - 1], ids[-1:]])
