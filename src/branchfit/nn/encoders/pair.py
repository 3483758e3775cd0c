"""A forward and a backward language model as one encoder, with their states side by side at each token."""

from collections.abc import Iterator
from typing import Literal

from torch import Tensor, nn

from branchfit.nn.dropout import Dropouts
from branchfit.nn.encoders.awd_lstm import AwdLstm, AwdLstmSpec
from branchfit.nn.encoders.base import BaseEncoderSpec, Encoder, LayerSelection, OneWay, side_by_side
from branchfit.nn.lstm import LstmStack


class PairSpec(BaseEncoderSpec):
    not_a_language_model = (
        "a pair is two language models: run stage=finetune on each, and pair the results for the classifier"
    )
    kind: Literal["pair"]
    forward: AwdLstmSpec
    backward: AwdLstmSpec


class Pair(Encoder):
    def __init__(self, spec: PairSpec, vocab_size: int) -> None:
        super().__init__()
        self.spec = spec
        self.ahead, self.behind = AwdLstm(spec.forward, vocab_size), AwdLstm(spec.backward, vocab_size)

    @property
    def widths(self) -> list[int]:
        return [ahead + behind for ahead, behind in zip(self.ahead.widths, self.behind.widths, strict=True)]

    def layer_groups(self) -> list[list[nn.Parameter]]:
        levels = zip(self.ahead.layer_groups(), self.behind.layer_groups(), strict=True)
        return [ahead + behind for ahead, behind in levels]

    def set_dropouts(self, dropouts: Dropouts) -> None:
        self.ahead.set_dropouts(dropouts)
        self.behind.set_dropouts(dropouts)

    def lstm_inputs(self) -> list[tuple[LstmStack, Tensor | None]]:
        return self.ahead.lstm_inputs() + self.behind.lstm_inputs()

    def one_way_stacks(self) -> list[OneWay]:
        return self.ahead.one_way_stacks() + self.behind.one_way_stacks()

    def forward(
        self, ids: Tensor, mask: Tensor, selection: LayerSelection, grad_tokens: int | None = None
    ) -> list[Tensor]:
        return side_by_side([side(ids, mask, selection, grad_tokens) for side in (self.ahead, self.behind)])

    def parts(self, ids: Tensor, selection: LayerSelection) -> Iterator[list[Tensor]]:
        for sides in zip(self.ahead.parts(ids, selection), self.behind.parts(ids, selection), strict=True):
            yield side_by_side(list(sides))
