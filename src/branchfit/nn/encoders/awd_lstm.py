"""The AWD-LSTM (Merity et al., 2017): an embedding, then LSTMs that end at the embedding's width."""

from typing import Literal

import torch
from pydantic import PositiveInt
from torch import Tensor, nn

from branchfit.nn.dropout import keep_mask, masked
from branchfit.nn.encoders.base import Encoder, Reading
from branchfit.nn.lstm import LstmStack, run_window
from branchfit.spec import Spec

Direction = Literal["forward", "backward", "both"]


class AwdLstmSpec(Spec):
    kind: Literal["awd_lstm"] = "awd_lstm"
    embedding: PositiveInt = 400
    hidden: PositiveInt = 1152
    layers: PositiveInt = 3
    direction: Direction = "forward"


class AwdLstm(Encoder):
    window = 256

    def __init__(self, spec: AwdLstmSpec, vocab_size: int) -> None:
        super().__init__()
        self.spec = spec
        self.embedding = nn.Parameter(torch.empty(vocab_size, spec.embedding).uniform_(-0.1, 0.1))
        self.directions = ("forward", "backward") if spec.direction == "both" else (spec.direction,)
        widths = [spec.embedding, *[spec.hidden] * (spec.layers - 1), spec.embedding]
        self.stacks = nn.ModuleList(LstmStack(widths) for _ in self.directions)

    @property
    def lstms(self) -> list[LstmStack]:
        """One stack for each direction."""
        return [stack for stack in self.stacks if isinstance(stack, LstmStack)]

    @property
    def widths(self) -> list[int]:
        return [layer.width * len(self.directions) for layer in self.lstms[0].layers]

    def layer_groups(self) -> list[list[nn.Parameter]]:
        levels = zip(*(stack.layers for stack in self.lstms), strict=True)
        return [[self.embedding], *([weight for layer in level for weight in layer.parameters()] for level in levels)]

    def embed(self, ids: Tensor) -> Tensor:
        rows_kept = keep_mask((len(self.embedding), 1), self.active_dropouts.embedding, ids.device)
        return masked(nn.functional.embedding(ids, self.embedding), None if rows_kept is None else rows_kept[ids])

    def forward(self, ids: Tensor, mask: Tensor, reading: Reading, grad_tokens: int | None = None) -> list[Tensor]:
        by_direction = []
        for direction, stack in zip(self.directions, self.lstms, strict=True):
            if direction == "forward":
                by_direction.append(self._read(stack, ids, reading, grad_tokens))
            else:
                order = _reversed_positions(mask)
                rows = torch.arange(len(ids), device=ids.device)[:, None]
                states = self._read(stack, ids[rows, order], reading, grad_tokens)
                by_direction.append([layer[rows, order] for layer in states])
        return [torch.cat(sides, -1) if sides[1:] else sides[0] for sides in zip(*by_direction, strict=True)]

    def _read(self, stack: LstmStack, ids: Tensor, reading: Reading, grad_tokens: int | None) -> list[Tensor]:
        draws = stack.draw(len(ids), self.active_dropouts, depth=max(reading.layers) + 1)
        state = stack.initial_state(len(ids))
        windows = []
        for index, inputs in enumerate(self.embed(ids).split(self.window, 1)):
            within_cap = grad_tokens is None or index * self.window < grad_tokens
            with torch.set_grad_enabled(torch.is_grad_enabled() and within_cap):
                outputs, state = run_window(inputs, state, draws, reading.cells)
            windows.append([outputs[layer] for layer in reading.layers])
        return [torch.cat(parts, 1) for parts in zip(*windows, strict=True)]


def _reversed_positions(mask: Tensor) -> Tensor:
    """Reverse each document's tokens. The opening marker and the padding stay, so this is its own inverse."""
    positions = torch.arange(mask.shape[1], device=mask.device).expand_as(mask)
    return torch.where(mask & (positions > 0), mask.sum(1, keepdim=True) - positions, positions)
