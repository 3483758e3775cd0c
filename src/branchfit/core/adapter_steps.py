"""The steps that train a fit's adapters, one after another.

Each fold gets an adapter of its own: one that had learned the rows left out would flatter every score.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor, nn

from branchfit.core.heads import Head
from branchfit.core.reader import Reader
from branchfit.core.steps import Batch, Steps
from branchfit.features.pooling import mean_vectors
from branchfit.features.states import LiveStates, States
from branchfit.fitting.adapter import AdapterJob, adapter_schedule, new_adapter
from branchfit.fitting.phases import Phase
from branchfit.fitting.schedule import AdapterSpec
from branchfit.nn.encoders.compiled import CompiledEncoder
from branchfit.nn.randomness import global_generators_kept
from branchfit.tasks.base import Metrics
from branchfit.text.tokenizer import Ids


class AdapterSteps(Steps):
    title = "Training the adapter"

    def __init__(self, spec: AdapterSpec, heads: Sequence[Head], reader: Reader, frozen: States) -> None:
        """Gives each fold's readout a new adapter. `frozen` holds the training rows' states without one."""
        reader = _with_gradients(reader)
        super().__init__(reader.context)
        self.schedule = adapter_schedule(spec)
        self._most_tokens = spec.tokens
        self._selection = heads[0].readouts[0].selection
        # In a tuple, so that they are not checkpointed, and the encoder stays in eval mode.
        self._sources = (reader.encoder, frozen)
        self._jobs: dict[Phase, AdapterJob] = {}
        self.steps_per_epoch = 0
        seed = self.context.settings.seed
        steps = self.context.settings.trainer.max_steps or spec.steps
        targets = reader.encoder.adapter_targets(self._selection)
        for head in heads:
            for fold in head.folds:
                adapter = new_adapter(spec, targets, seed)
                fold.readout.read_through(adapter)
                job = AdapterJob(
                    adapter, head.plan.task, head.examples("train", fold.rows), head.plan.names, steps, seed
                )
                start = self.steps_per_epoch
                self.steps_per_epoch += len(job.batches)
                self._jobs[Phase(range(start, self.steps_per_epoch), 1, spec.lr)] = job
        self.adapters = nn.ModuleList(job.adapter for job in self._jobs.values())
        self.phase = next(iter(self._jobs))
        self._bank = torch.zeros(0)
        self._banked_from = -1

    def phases(self) -> list[Phase]:
        return list(self._jobs)

    def layer_groups(self) -> list[list[nn.Parameter]]:
        return [list(self._jobs[self.phase].adapter.parameters())]

    def enter(self, phase: Phase) -> None:
        super().enter(phase)
        encoder, frozen = self._sources
        job = self._jobs[phase]
        if self._banked_from != phase.steps.start:
            self._bank = mean_vectors(frozen, job.documents)
            self._banked_from = phase.steps.start
        tokens = [_opening(frozen.tokens[index], self._most_tokens) for index in job.documents]
        selection = self._selection._replace(adapter=job.adapter)
        self._live = (LiveStates(tokens, encoder, [selection], self.context.compute, frozen.token_budget),)

    def loss(self, batch: Batch) -> tuple[Tensor, Tensor]:
        (live,) = self._live
        job = self._jobs[self.phase]
        rows = job.batches[batch.step - self.phase.steps.start]
        shard = [rows[position] for position in self.ranks.shard(len(rows))]
        self.tokens_seen += int(live.lengths[shard].sum())
        # A rank with no row of its own must still give every weight a gradient.
        means = mean_vectors(live, shard or rows[:1])[: len(shard)]
        loss, self._bank = job.loss(rows, self.ranks.all_gather_rows(means, len(rows)), self._bank.to(live.device))
        return loss, loss

    def describe_loss(self, loss: float) -> Metrics:
        return {"adapter/loss": loss}

    def describe_rates(self, step: int) -> Metrics:
        return {"lr/adapter": self.rates(step)[0]}

    def carried_state(self) -> dict[str, Tensor]:
        return {"bank": self._bank, "banked_from": torch.tensor(self._banked_from)}

    def load_carried_state(self, state: dict[str, Tensor]) -> None:
        self._bank = state["bank"]
        self._banked_from = int(state["banked_from"])


def _with_gradients(reader: Reader) -> Reader:
    """Neither int8 nor a compiled graph has any."""
    encoder = reader.encoder
    compute = reader.context.compute.in_floats
    if isinstance(encoder, CompiledEncoder):
        assert reader.saved is not None
        with global_generators_kept():
            encoder = reader.saved.load()
        compute = compute.prepare_frozen(encoder, reader.saved.manifest.vocab_size)
    return replace(reader, encoder=encoder, context=replace(reader.context, compute=compute))


def _opening(ids: Ids, tokens: int) -> Ids:
    """With the last token, which is the closing marker where there is one."""
    return ids if len(ids) <= tokens else np.concatenate([ids[: tokens - 1], ids[-1:]])
