"""The steps that train a fit's adapters, one after another.

Each fold gets an adapter of its own: one that had learned the rows left out would flatter every score.
"""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor, nn

from branchfit.core.heads import Head
from branchfit.core.reader import Reader
from branchfit.core.steps import Batch, Steps
from branchfit.features.pooling import mean_vectors
from branchfit.features.states import LiveStates, States
from branchfit.features.upper_states import UpperStates
from branchfit.fitting.adapter import AdapterJob, adapter_schedule, adapter_steps, has_many_rows, new_adapter
from branchfit.fitting.excerpts import learned_positions
from branchfit.fitting.phases import Phase
from branchfit.fitting.schedule import AdapterSpec
from branchfit.nn.adapter import layer_of
from branchfit.nn.encoders.compiled import CompiledEncoder
from branchfit.nn.encoders.hub import HubEncoder
from branchfit.nn.randomness import global_generators_kept
from branchfit.tasks.base import Metrics

# The rate grows as the layers get fewer, but no further than it was tried.
_LEAST_SHARE_FOR_RATE = 1 / 3


class AdapterSteps(Steps):
    title = "Training the adapter"

    def __init__(
        self,
        spec: AdapterSpec,
        heads: Sequence[Head],
        reader: Reader,
        frozen: States,
        lower: States | None,
        depth: int,
        field_marker: int | None,
    ) -> None:
        """Gives each fold's readout a new adapter, in the layers above the lowest `depth`.

        `frozen` holds the training rows' states without one, and `lower` any states of theirs from under it.
        """
        reader = _with_gradients(reader)
        super().__init__(reader.context)
        settings = self.context.settings
        self.schedule = adapter_schedule(spec)
        self._most_tokens = spec.tokens
        self._field_marker = field_marker
        self._selection = heads[0].readouts[0].selection
        # In a tuple, so that they are not checkpointed, and the encoder stays in eval mode.
        self._sources = (reader.encoder, frozen, lower)
        self._jobs: dict[Phase, AdapterJob] = {}
        self.steps_per_epoch = 0
        every_target = reader.encoder.adapter_targets(self._selection)
        targets = {name: shape for name, shape in every_target.items() if layer_of(name) >= depth}
        share_of_layers = len(targets) / len(every_target)
        for head in heads:
            many_rows = has_many_rows(spec, head.plan.training_rows)
            for fold in head.folds:
                adapter = new_adapter(spec, targets, len(head.plan.rows["train"]), settings.seed)
                fold.readout.read_through(adapter)
                steps = adapter_steps(spec, len(fold.rows), many_rows, share_of_layers, settings.effort)
                steps = settings.trainer.max_steps or steps
                train = head.examples("train", fold.rows)
                job = AdapterJob(adapter, head.plan.task, train, head.plan.names, steps, settings.seed, many_rows)
                start = self.steps_per_epoch
                self.steps_per_epoch += len(job.batches)
                lr = spec.lr / max(share_of_layers, _LEAST_SHARE_FOR_RATE)
                self._jobs[Phase(range(start, self.steps_per_epoch), 1, lr)] = job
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
        encoder, frozen, lower = self._sources
        job = self._jobs[phase]
        if self._banked_from != phase.steps.start:
            self._bank = mean_vectors(frozen, job.documents)
            self._banked_from = phase.steps.start
        tokens = [frozen.tokens[document] for document in job.documents]
        positions = learned_positions(tokens, job.memberships.numpy(), self._most_tokens, self._field_marker)
        selection = self._selection._replace(adapter=job.adapter)
        compute = self.context.compute
        live: States
        if lower is None:
            kept = [ids[read] for ids, read in zip(tokens, positions, strict=True)]
            live = LiveStates(kept, encoder, [selection], compute, frozen.token_budget)
        else:
            assert isinstance(encoder, HubEncoder)
            live = UpperStates(lower, list(zip(job.documents, positions, strict=True)), encoder, selection, compute)
        self._live = (live,)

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
