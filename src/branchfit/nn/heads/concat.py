"""ULMFiT's concat pooling (Howard and Ruder, 2018): [hₙ, max h, mean h] through two dense blocks."""

from typing import Literal

import torch
from pydantic import PositiveInt
from torch import Tensor, nn

from branchfit.nn.dropout import Rate
from branchfit.nn.heads.base import BaseHeadSpec, Head, Pooled, dense_block, last_state, mean_state


class ConcatSpec(BaseHeadSpec):
    kind: Literal["concat"] = "concat"
    hidden: PositiveInt = 50
    dropout: Rate = 0.4
    hidden_dropout: Rate = 0.1


class Concat(Head):
    explains = (
        "Weights only: this head has no attention and cannot be split exactly. A weight is the share of "
        "max-pooled features that a token supplied, and does not show which way it counted."
    )

    def __init__(self, spec: ConcatSpec, width: int, outputs: int, drop_mult: float = 1) -> None:
        super().__init__()
        self.dense = nn.Sequential(
            dense_block(3 * width, spec.hidden, spec.dropout, drop_mult),
            nn.ReLU(),
            dense_block(spec.hidden, outputs, spec.hidden_dropout, min(drop_mult, 1)),
        )

    def pool(self, states: Tensor, mask: Tensor) -> Pooled:
        highest = states.masked_fill(~mask[..., None], -torch.inf).amax(1)
        return Pooled(torch.cat([last_state(states, mask), highest, mean_state(states, mask)], 1), features=states)

    def merge(self, earlier: Tensor, later: Tensor, share: Tensor) -> Tensor:
        (_, highest, mean), (last, later_highest, later_mean) = earlier.chunk(3), later.chunk(3)
        return torch.cat([last, highest.maximum(later_highest), mean.lerp(later_mean, share)])

    def weigh(self, pooled: Pooled, mask: Tensor) -> Tensor:
        assert pooled.features is not None
        states = pooled.features.masked_fill(~mask[..., None], -torch.inf)
        highest = states == states.amax(1, keepdim=True)
        return (highest / highest.sum(1, keepdim=True)).mean(2)[:, None]

    def classify(self, vector: Tensor) -> Tensor:
        logits: Tensor = self.dense(vector)
        return logits
