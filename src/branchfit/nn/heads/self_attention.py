"""Structured self-attention (Lin et al., 2017).

    A = softmax(W₂ tanh(W₁Hᵀ))    M = AH    penalty = mean((AAᵀ − I)²)

The penalty is the mean over the rows × rows entries, as in the authors' code. Their paper's sum would
be 900 times stronger at 30 rows.
"""

from typing import Literal

import torch
from pydantic import NonNegativeFloat, PositiveInt
from torch import Tensor, nn

from branchfit.nn.dropout import Rate, scale_rate
from branchfit.nn.heads.base import BaseHeadSpec, Head, Pooled, attend
from branchfit.nn.randomness import Dropout, Linear


class SelfAttentionSpec(BaseHeadSpec):
    kind: Literal["self_attention"] = "self_attention"
    att_width: PositiveInt = 350
    rows: PositiveInt = 30
    hidden: PositiveInt = 64
    penalty: NonNegativeFloat = 1
    dropout: Rate = 0.4


class SelfAttention(Head):
    explains = (
        "Attention weights only: this head cannot be split exactly, "
        "so they show where it looked, and not which way a token counted."
    )

    def __init__(self, spec: SelfAttentionSpec, width: int, outputs: int, drop_mult: float = 1) -> None:
        super().__init__()
        self._penalty = spec.penalty
        self.att = nn.Sequential(
            Linear(width, spec.att_width, bias=False), nn.Tanh(), Linear(spec.att_width, spec.rows, bias=False)
        )
        dropout = scale_rate(spec.dropout, drop_mult)
        self.dense = nn.Sequential(
            Dropout(dropout),
            Linear(spec.rows * width, spec.hidden),
            nn.Tanh(),
            Dropout(dropout),
            Linear(spec.hidden, outputs),
        )

    def pool(self, states: Tensor, mask: Tensor) -> Pooled:
        weights = attend(scores := self.att(states), mask)  # [batch, rows, tokens]
        overlap = weights @ weights.transpose(1, 2) - torch.eye(weights.shape[1], device=weights.device)
        penalty = self._penalty * overlap.square().mean((1, 2))
        return Pooled((weights @ states).flatten(1), weights, penalty=penalty, scores=scores)

    def merge(self, earlier: Tensor, later: Tensor, share: Tensor) -> Tensor:
        return earlier.lerp(later, share.repeat_interleave(len(earlier) // len(share)))

    def classify(self, vector: Tensor) -> Tensor:
        logits: Tensor = self.dense(vector)
        return logits
