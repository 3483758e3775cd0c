"""Objectives: a language model's loss, and the state that it carries between windows.

loss = cross-entropy + α·mean(dropped h²) + β·mean((hₜ − hₜ₋₁)²) + γ·topic loss
"""

import sys
from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from branchfit.fitting.schedule import ScheduleSpec
from branchfit.nn.dropout import locked_dropout
from branchfit.nn.encoders.awd_lstm import AwdLstm
from branchfit.nn.encoders.base import Encoder
from branchfit.nn.losses.decoder import IGNORED, chunk_rows, decoder_loss
from branchfit.nn.losses.sampled import draw_chances, sampled_loss
from branchfit.nn.losses.topic import Continuation, TopicLoss
from branchfit.nn.lstm import State, run_window


class WindowLoss(NamedTuple):
    summed: Tensor
    """Cross-entropy, summed over the targets."""
    targets: Tensor
    penalty: Tensor
    state: State
    top: Tensor | None = None
    """An LSTM's last layer after dropout, [directions × streams, window, width]."""


Guesses = Iterable[tuple[Tensor, Tensor]]
"""In parts that fit in memory: logits [tokens, vocabulary] in fp32, and the right tokens."""


class Objective(nn.Module, ABC):
    encoder: Encoder
    directions: tuple[str, ...]
    vocab_size: int
    longest_window = sys.maxsize

    @abstractmethod
    def layer_groups(self) -> list[list[nn.Parameter]]: ...

    @abstractmethod
    def initial_state(self, streams: int) -> State:
        """Tensors with a row for each stream."""

    @abstractmethod
    def decoder_weights(self) -> dict[str, Tensor]: ...

    @abstractmethod
    def forward(
        self, inputs: Tensor, targets: Tensor, state: State, continuation: Continuation | None = None
    ) -> WindowLoss:
        """Inputs and their next tokens are [directions, streams, window]."""

    @abstractmethod
    def guess(self, inputs: Tensor, targets: Tensor, state: State) -> tuple[Guesses, State]:
        """For scoring. It leaves out the targets that are `IGNORED`."""


class NextToken(Objective):
    """Forward, backward or joint. The decoder is the embedding, with a bias, for every direction."""

    encoder: AwdLstm

    def __init__(
        self,
        encoder: AwdLstm,
        bias: Tensor,
        log_frequencies: Tensor,
        schedule: ScheduleSpec,
        topics: Tensor | None = None,
    ) -> None:
        super().__init__()
        self.encoder, self.directions, self._schedule = encoder, encoder.directions, schedule
        self.bias = nn.Parameter(bias.float().clone())
        self.vocab_size = len(bias)
        tokens = schedule.sampled_pieces
        self._chances = draw_chances(log_frequencies, tokens) if tokens and tokens < len(bias) else None
        self.gist = None if topics is None else TopicLoss(encoder.embedding.shape[1], topics)

    def layer_groups(self) -> list[list[nn.Parameter]]:
        # The embedding is the decoder, so it is the top group, and trains even when the rest is frozen.
        embedding, *layers = self.encoder.layer_groups()
        return [*layers, [*embedding, self.bias, *(self.gist.parameters() if self.gist else ())]]

    def initial_state(self, streams: int) -> State:
        return [part for stack in self.encoder.lstms for part in stack.initial_state(streams)]

    def decoder_weights(self) -> dict[str, Tensor]:
        return {"bias": self.bias}

    def _read(self, inputs: Tensor, state: State) -> tuple[Tensor, State]:
        """The last layer, [directions × streams, window, width], and the state to carry on."""
        dropouts = self.encoder.active_dropouts
        per_stack = len(state) // len(self.directions)
        tops = []
        carried = []
        by_direction = self.encoder.embed(inputs, self.encoder.embedding)
        for index, (stack, embedded) in enumerate(zip(self.encoder.lstms, by_direction, strict=True)):
            stack_state = state[index * per_stack : (index + 1) * per_stack]
            outputs, stack_state = run_window(embedded, stack_state, stack.draw(len(embedded), dropouts))
            tops.append(outputs[-1])
            carried += [values.detach() for values in stack_state]
        return torch.cat(tops).float(), carried

    def guess(self, inputs: Tensor, targets: Tensor, state: State) -> tuple[Guesses, State]:
        top, carried = self._read(inputs, state)
        targets = targets.flatten(0, 1)
        scored = targets != IGNORED
        rows = chunk_rows(top)
        parts = top[scored].split(rows)
        logits = (functional.linear(part, self.encoder.embedding, self.bias).float() for part in parts)
        return zip(logits, targets[scored].split(rows), strict=True), carried

    def forward(
        self, inputs: Tensor, targets: Tensor, state: State, continuation: Continuation | None = None
    ) -> WindowLoss:
        top, carried = self._read(inputs, state)
        dropped = locked_dropout(top, self.encoder.active_dropouts.output, self.training)
        decoding = dropped.flatten(0, 1), self.encoder.embedding, self.bias, targets.flatten()
        if self.training and self._chances is not None:
            self._chances = self._chances.to(top.device)
            summed = sampled_loss(*decoding, self._chances)
        else:
            summed = decoder_loss(*decoding)
        penalty = self._schedule.activation_penalty * dropped.square().mean()
        if top.shape[1] > 1:
            penalty = penalty + self._schedule.change_penalty * top.diff(dim=1).square().mean()
        if self.gist and continuation:
            penalty = penalty + self._schedule.gist_weight * self.gist(dropped, self.encoder.embedding, continuation)
        return WindowLoss(summed, (targets != IGNORED).sum(), penalty, carried, dropped)
