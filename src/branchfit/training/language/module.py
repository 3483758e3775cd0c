"""The module of `stage=pretrain` and `stage=finetune`."""

import math

import torch
from torch import Tensor, nn

from branchfit.core.context import Context
from branchfit.data.corpus import Corpus
from branchfit.data.streams import Streams
from branchfit.nn.losses.topic import Continuation
from branchfit.tasks.base import Metrics
from branchfit.training.engine.module import Batch, StageModule
from branchfit.training.language.objectives import Objective, WindowLoss

# Fixed, so that perplexities compare across batch sizes, seeds and numbers of ranks.
_VALIDATION_STREAMS, _VALIDATION_TOKENS = 32, 200_000


class LanguageModel(StageModule):
    def __init__(self, context: Context, objective: Objective, train: Corpus, validation: Corpus | None) -> None:
        super().__init__(context)
        self.objective, self._validation = objective, validation
        schedule, own = self.schedule, self.ranks.shard(self.schedule.batch_size)
        objective.encoder.set_dropouts(schedule.dropout.scaled(schedule.drop_mult))
        window = min(schedule.window, objective.longest_window)
        self.streams = Streams(train, schedule.batch_size, window, objective.directions, context.settings.seed)
        self.steps_per_epoch = self.streams.steps_per_epoch
        self.micro_batches_per_step = parts = context.settings.trainer.accumulate_grad_batches
        self._parts = [own[len(own) * part // parts : len(own) * (part + 1) // parts] for part in range(parts)]
        self._states = [objective.initial_state(len(part)) for part in self._parts]

    def layer_groups(self) -> list[list[nn.Parameter]]:
        return self.objective.layer_groups()

    def rates(self, step: int) -> list[float]:
        return [rate * self.objective.encoder.rate_scale for rate in super().rates(step)]

    def loss(self, batch: Batch) -> tuple[Tensor, Tensor]:
        streams = self._parts[batch.micro_batch]
        state = self._states[batch.micro_batch]
        if batch.step % self.steps_per_epoch == 0:
            state = self.objective.initial_state(len(streams))
        inputs, targets = (ids.to(self.device, non_blocking=True) for ids in self.streams.batch(batch.step, streams))
        continuation = None
        if self.schedule.gist_weight:
            continuation = Continuation(
                *(part.to(self.device) for part in self.streams.continuation(batch.step, streams))
            )
        result = self.objective(inputs, targets, [part.to(self.device) for part in state], continuation)
        self._states[batch.micro_batch] = result.state
        self.tokens_seen += inputs.numel()
        # Ranks and parts are averaged as equals, so one with more streams must weigh more.
        weight = len(streams) * self.ranks.world_size * self.micro_batches_per_step / self.streams.count
        cross_entropy = result.summed / result.targets.clamp(min=1)
        return weight * (cross_entropy + self.penalty(result, batch.step, streams)), weight * cross_entropy

    def penalty(self, result: WindowLoss, step: int, streams: range) -> Tensor:
        """All that is learned beside the cross-entropy."""
        return result.penalty

    def describe_loss(self, loss: float) -> Metrics:
        return {"train/loss": loss, "train/perplexity": _perplexity(loss)}

    def validate(self) -> Metrics:
        if self._validation is None:
            return {}
        window = self.streams.window
        count = max(1, min(_VALIDATION_STREAMS, int(self._validation.lengths.sum()) // (4 * window)))
        streams = Streams(self._validation, count, window, self.objective.directions, seed=0)
        totals = torch.zeros(2, dtype=torch.float64)
        if own := self.ranks.shard(count):
            state = self.objective.initial_state(len(own))
            for inputs, targets in streams.each_token_once(own, _VALIDATION_TOKENS):
                result = self.objective(inputs.to(self.device), targets.to(self.device), state)
                state = result.state
                totals += torch.stack([result.summed, result.targets]).cpu()
        summed, scored = self.ranks.all_reduce(totals).tolist()
        if not scored:
            return {}
        return {"validation/loss": summed / scored, "validation/perplexity": _perplexity(summed / scored)}

    def carried_state(self) -> dict[str, Tensor]:
        return {
            str(index): self.ranks.all_gather_rows(torch.cat(parts).float().cpu(), self.streams.count)
            for index, parts in enumerate(zip(*self._states, strict=True))
        }

    def load_carried_state(self, state: dict[str, Tensor]) -> None:
        self._states = [
            [state[str(index)][part.start : part.stop] for index in range(len(state))] for part in self._parts
        ]


def _perplexity(loss: float) -> float:
    return math.exp(min(loss, 700))
