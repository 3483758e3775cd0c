"""A bidirectional LSTM (Lin et al., 2017). Each layer reads both sides of the one below, so it is no language model."""

from collections.abc import Iterator
from functools import partial
from typing import Literal

import torch
from pydantic import PositiveInt
from torch import Tensor, nn

from branchfit.nn.directions import flipped
from branchfit.nn.encoders.base import BaseEncoderSpec, LayerSelection
from branchfit.nn.encoders.recurrent import RecurrentEncoder, random_embedding
from branchfit.nn.encoders.sweep import Sweep, part_bounds
from branchfit.nn.lstm import Draw, LstmStack


class BiLstmSpec(BaseEncoderSpec):
    not_a_language_model = (
        "a bilstm sees the token that it would predict: for a language model use encoder=awd_lstm direction=both"
    )
    kind: Literal["bilstm"] = "bilstm"
    embedding: PositiveInt = 300
    hidden: PositiveInt = 300
    """The width of each direction."""
    layers: PositiveInt = 1


class BiLstm(RecurrentEncoder):
    spec: BiLstmSpec

    def __init__(self, spec: BiLstmSpec, vocab_size: int) -> None:
        super().__init__()
        self.spec = spec
        self.embedding = random_embedding(vocab_size, spec.embedding)
        self.sides = [
            (LstmStack([inputs, spec.hidden]), LstmStack([inputs, spec.hidden]))
            for inputs in [spec.embedding, *self.widths[:-1]]
        ]
        """Each layer's forward and backward LSTM."""
        self.levels = nn.ModuleList(map(nn.ModuleList, self.sides))

    @property
    def widths(self) -> list[int]:
        return [2 * self.spec.hidden] * self.spec.layers

    def layer_groups(self) -> list[list[nn.Parameter]]:
        return [[self.embedding], *(list(level.parameters()) for level in self.levels)]

    def lstm_inputs(self) -> list[tuple[LstmStack, Tensor | None]]:
        return [(side, None if level else self.embedding) for level, sides in enumerate(self.sides) for side in sides]

    def forward(
        self, ids: Tensor, mask: Tensor, selection: LayerSelection, grad_tokens: int | None = None
    ) -> list[Tensor]:
        def both_ways(layer: int, inputs: Tensor, draws: list[list[Draw]], cells: bool) -> Tensor:
            stacks, only = self.sides[layer], LayerSelection((0,), cells)
            (ahead,) = self.read(stacks[0], inputs, mask, draws[0], only, grad_tokens)
            (behind,) = self.read(stacks[1], flipped(inputs, mask, marker=False), mask, draws[1], only, grad_tokens)
            return torch.cat([ahead, flipped(behind, mask, marker=False)], -1)

        inputs, dropouts, top = self.embed(ids, self.embedding), self.active_dropouts, max(selection.layers)
        states = {}
        for layer, sides in enumerate(self.sides[: top + 1]):
            draws = [side.draw(ids.shape[0], dropouts) for side in sides]
            if layer in selection.layers:
                states[layer] = both_ways(layer, inputs, draws, selection.cells)
            if layer < top:
                reusable = layer in states and not selection.cells
                inputs = states[layer] if reusable else both_ways(layer, inputs, draws, cells=False)
                dropouts = dropouts.model_copy(update={"input": dropouts.hidden})
        return [states[layer] for layer in selection.layers]

    def parts(self, ids: Tensor, selection: LayerSelection) -> Iterator[list[Tensor]]:
        bounds = part_bounds(len(ids))
        order = list(range(len(bounds)))

        def states(layer: int, part: int, cells: bool = False) -> Tensor:
            if layer < 0:
                return self.embed(ids[None, bounds[part]], self.embedding)
            return torch.cat([sweep.read(part, cells)[0] for sweep in sweeps[layer]], -1)

        sweeps = [
            (
                Sweep(ahead, 1, partial(states, below), order, False),
                Sweep(behind, 1, partial(states, below), order[::-1], True),
            )
            for below, (ahead, behind) in enumerate(self.sides, -1)
        ]
        return ([states(layer, part, selection.cells) for layer in selection.layers] for part in order)
