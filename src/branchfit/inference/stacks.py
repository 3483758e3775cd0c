"""An AWD-LSTM encoder taken apart, for code that runs its LSTMs in a way of its own."""

from typing import NamedTuple

from torch import Tensor

from branchfit.nn.encoders.awd_lstm import AwdLstm
from branchfit.nn.encoders.base import Encoder
from branchfit.nn.encoders.pair import Pair
from branchfit.nn.lstm import LstmStack


class OneWay(NamedTuple):
    embedding: Tensor
    stack: LstmStack
    backward: bool
    """It reads the opening marker, then the other tokens from last to first."""


def one_way_stacks(encoder: Encoder) -> list[OneWay]:
    """The stacks whose states, side by side, are the encoder's. Other kinds of encoder have none."""
    if isinstance(encoder, Pair):
        return one_way_stacks(encoder.ahead) + one_way_stacks(encoder.behind)
    if not isinstance(encoder, AwdLstm):
        return []
    directions = zip(encoder.directions, encoder.lstms, strict=True)
    return [OneWay(encoder.embedding, stack, direction == "backward") for direction, stack in directions]
