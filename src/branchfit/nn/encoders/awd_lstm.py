"""The AWD-LSTM (Merity et al., 2017): an embedding, then LSTMs that end at the embedding's width."""

from collections.abc import Iterator
from functools import partial
from typing import Literal

from pydantic import PositiveInt
from torch import Tensor, nn

from branchfit.nn.directions import flipped
from branchfit.nn.encoders.base import BaseEncoderSpec, LayerSelection, OneWay, side_by_side
from branchfit.nn.encoders.recurrent import RecurrentEncoder, random_embedding
from branchfit.nn.encoders.sweep import Sweep, part_bounds
from branchfit.nn.lstm import LstmLayer, LstmStack

Direction = Literal["forward", "backward", "both"]


class AwdLstmSpec(BaseEncoderSpec):
    has_direction = joins_a_pair = True
    kind: Literal["awd_lstm"] = "awd_lstm"
    embedding: PositiveInt = 400
    hidden: PositiveInt = 1152
    layers: PositiveInt = 3
    direction: Direction = "forward"


class PairSpec(BaseEncoderSpec):
    not_a_language_model = (
        "a pair is two language models: run stage=finetune on each, and pair the results for the classifier"
    )
    kind: Literal["pair"]
    forward: AwdLstmSpec
    backward: AwdLstmSpec


class OneWayEncoder(RecurrentEncoder):
    """Its `one_way_stacks` each read the text by themselves, and their states stand side by side at each token."""

    def _levels(self) -> list[tuple[LstmLayer, ...]]:
        return list(zip(*(side.stack.layers for side in self.one_way_stacks()), strict=True))

    @property
    def widths(self) -> list[int]:
        return [sum(layer.width for layer in level) for level in self._levels()]

    def layer_groups(self) -> list[list[nn.Parameter]]:
        embeddings = list(dict.fromkeys(side.embedding for side in self.one_way_stacks()))
        return [embeddings, *([weight for layer in level for weight in layer.parameters()] for level in self._levels())]

    def lstm_inputs(self) -> list[tuple[LstmStack, Tensor | None]]:
        return [(side.stack, side.embedding) for side in self.one_way_stacks()]

    def forward(
        self, ids: Tensor, mask: Tensor, selection: LayerSelection, grad_tokens: int | None = None
    ) -> list[Tensor]:
        by_side = []
        for embedding, stack, backward in self.one_way_stacks():
            draws = stack.draw(ids.shape[0], self.active_dropouts, depth=max(selection.layers) + 1)
            inputs = self.embed(flipped(ids, mask) if backward else ids, embedding)
            states = self.read(stack, inputs, mask, draws, selection, grad_tokens)
            by_side.append([flipped(layer, mask) if backward else layer for layer in states])
        return side_by_side(by_side)

    def parts(self, ids: Tensor, selection: LayerSelection) -> Iterator[list[Tensor]]:
        bounds = part_bounds(len(ids))
        orders = {False: list(range(len(bounds))), True: [0, *range(len(bounds) - 1, 0, -1)]}

        def inputs(embedding: Tensor, part: int) -> Tensor:
            return self.embed(ids[None, bounds[part]], embedding)

        sweeps = [
            Sweep(stack, max(selection.layers) + 1, partial(inputs, embedding), orders[backward], backward)
            for embedding, stack, backward in self.one_way_stacks()
        ]
        for part in range(len(bounds)):
            layers = side_by_side([sweep.read(part, selection.cells) for sweep in sweeps])
            yield [layers[layer] for layer in selection.layers]


class AwdLstm(OneWayEncoder):
    def __init__(self, spec: AwdLstmSpec, vocab_size: int) -> None:
        super().__init__()
        self.spec = spec
        self.embedding = random_embedding(vocab_size, spec.embedding)
        self.directions = ("forward", "backward") if spec.direction == "both" else (spec.direction,)
        widths = [spec.embedding, *[spec.hidden] * (spec.layers - 1), spec.embedding]
        self.lstms = [LstmStack(widths) for _ in self.directions]
        self.stacks = nn.ModuleList(self.lstms)

    def one_way_stacks(self) -> list[OneWay]:
        sides = zip(self.directions, self.lstms, strict=True)
        return [OneWay(self.embedding, stack, direction == "backward") for direction, stack in sides]


class Pair(OneWayEncoder):
    """A forward and a backward language model as one encoder."""

    def __init__(self, spec: PairSpec, vocab_size: int) -> None:
        super().__init__()
        self.spec = spec
        self.ahead, self.behind = AwdLstm(spec.forward, vocab_size), AwdLstm(spec.backward, vocab_size)

    def one_way_stacks(self) -> list[OneWay]:
        return self.ahead.one_way_stacks() + self.behind.one_way_stacks()
