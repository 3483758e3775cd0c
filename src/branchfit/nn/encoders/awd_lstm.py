"""The AWD-LSTM (Merity et al., 2017): an embedding, then LSTMs that end at the embedding's width."""

from collections.abc import Iterator
from typing import Literal

from pydantic import PositiveInt
from torch import Tensor, nn

from branchfit.nn.directions import flipped
from branchfit.nn.encoders.base import BaseEncoderSpec, LayerSelection, OneWay, side_by_side
from branchfit.nn.encoders.recurrent import RecurrentEncoder
from branchfit.nn.encoders.sweep import Sweep, part_bounds
from branchfit.nn.lstm import LstmStack

Direction = Literal["forward", "backward", "both"]


class AwdLstmSpec(BaseEncoderSpec):
    has_direction = joins_a_pair = True
    kind: Literal["awd_lstm"] = "awd_lstm"
    embedding: PositiveInt = 400
    hidden: PositiveInt = 1152
    layers: PositiveInt = 3
    direction: Direction = "forward"


class AwdLstm(RecurrentEncoder):
    def __init__(self, spec: AwdLstmSpec, vocab_size: int) -> None:
        super().__init__(vocab_size, spec.embedding)
        self.spec = spec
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

    def lstm_inputs(self) -> list[tuple[LstmStack, Tensor | None]]:
        return [(stack, self.embedding) for stack in self.lstms]

    def one_way_stacks(self) -> list[OneWay]:
        sides = zip(self.directions, self.lstms, strict=True)
        return [OneWay(self.embedding, stack, direction == "backward") for direction, stack in sides]

    def forward(
        self, ids: Tensor, mask: Tensor, selection: LayerSelection, grad_tokens: int | None = None
    ) -> list[Tensor]:
        by_direction = []
        for direction, stack in zip(self.directions, self.lstms, strict=True):
            draws = stack.draw(len(ids), self.active_dropouts, depth=max(selection.layers) + 1)
            inputs = self.embed(ids if direction == "forward" else flipped(ids, mask))
            states = self.read(inputs, mask, stack.initial_state(len(ids)), draws, selection, grad_tokens)
            by_direction.append([layer if direction == "forward" else flipped(layer, mask) for layer in states])
        return side_by_side(by_direction)

    def parts(self, ids: Tensor, selection: LayerSelection) -> Iterator[list[Tensor]]:
        bounds, depth = part_bounds(len(ids)), max(selection.layers) + 1
        orders = {False: list(range(len(bounds))), True: [0, *range(len(bounds) - 1, 0, -1)]}
        sweeps = [
            Sweep(stack, depth, lambda part: self.embed(ids[None, bounds[part]]), orders[backward], backward)
            for _, stack, backward in self.one_way_stacks()
        ]
        for part in range(len(bounds)):
            layers = side_by_side([sweep.read(part, selection.cells) for sweep in sweeps])
            yield [layers[layer] for layer in selection.layers]
