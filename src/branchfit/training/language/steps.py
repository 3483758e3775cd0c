"""A language model's step: a window of each stream, with the state that the last one left."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from branchfit.core.context import Context
from branchfit.core.steps import Batch, Steps
from branchfit.data.corpus import Corpus
from branchfit.nn.losses.topic import Continuation
from branchfit.tasks.base import Metrics
from branchfit.training.language.objectives import Objective, WindowLoss
from branchfit.training.language.streams import Streams

# Past this, a perplexity overflows.
_LARGEST_LOSS = 700


@dataclass(frozen=True)
class Window(Batch):
    inputs: Tensor
    """Token ids, [directions, this rank's streams, window]."""
    targets: Tensor
    continuation: Continuation | None


class LanguageSteps(Steps):
    def __init__(self, context: Context, objective: Objective, train: Corpus) -> None:
        super().__init__(context)
        self.objective = objective
        self.device = context.compute.device
        schedule = self.schedule
        objective.encoder.set_dropouts(schedule.dropout.scaled(schedule.drop_mult))
        window = min(schedule.window, objective.longest_window)
        self.streams = Streams(train, schedule.batch_size, window, objective.directions, context.settings.seed)
        self.steps_per_epoch = self.streams.steps_per_epoch
        self.micro_batches_per_step = parts = context.settings.trainer.accumulate_grad_batches
        shard = self.ranks.shard(schedule.batch_size)
        self._parts = [shard[len(shard) * part // parts : len(shard) * (part + 1) // parts] for part in range(parts)]
        self._states = [objective.initial_state(len(part)) for part in self._parts]

    def layer_groups(self) -> list[list[nn.Parameter]]:
        return self.objective.layer_groups()

    def rates(self, step: int) -> list[float]:
        return [rate * self.objective.encoder.rate_scale for rate in super().rates(step)]

    def batches(self, first_step: int) -> Iterator[Window]:
        for batch in super().batches(first_step):
            streams = self._parts[batch.micro_batch]
            ids = self.streams.batch(batch.step, streams)
            inputs, targets = (part.to(self.device, non_blocking=True) for part in ids)
            continuation = None
            if self.schedule.gist_weight:
                parts = self.streams.continuation(batch.step, streams)
                continuation = Continuation(*(part.to(self.device) for part in parts))
            yield Window(batch.step, batch.micro_batch, inputs, targets, continuation)

    def loss(self, batch: Batch) -> tuple[Tensor, Tensor]:
        assert isinstance(batch, Window)
        streams = self._parts[batch.micro_batch]
        state = self._states[batch.micro_batch]
        if batch.step % self.steps_per_epoch == 0:
            state = self.objective.initial_state(len(streams))
        state = [part.to(self.device) for part in state]
        result = self.objective(batch.inputs, batch.targets, state, batch.continuation)
        self._states[batch.micro_batch] = result.state
        self.tokens_seen += batch.inputs.numel()
        # Ranks and parts are averaged as equals, so one with more streams must weigh more.
        weight = len(streams) * self.ranks.world_size * self.micro_batches_per_step / self.streams.count
        cross_entropy = result.summed / result.targets.clamp(min=1)
        return weight * (cross_entropy + self.penalty(result, batch.step, streams)), weight * cross_entropy

    def penalty(self, result: WindowLoss, step: int, streams: range) -> Tensor:
        """All that is learned beside the cross-entropy."""
        return result.penalty

    def describe_loss(self, loss: float) -> Metrics:
        return {"train/loss": loss, "train/perplexity": math.exp(min(loss, _LARGEST_LOSS))}

    def carried_state(self) -> dict[str, Tensor]:
        return {
            str(index): self.ranks.all_gather_rows(torch.cat(parts).float().cpu(), self.streams.count)
            for index, parts in enumerate(zip(*self._states, strict=True))
        }

    def load_carried_state(self, state: dict[str, Tensor]) -> None:
        self._states = [
            [state[str(index)][part.start : part.stop] for index in range(len(state))] for part in self._parts
        ]
