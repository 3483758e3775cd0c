"""The head contract: pool token states into one vector, then classify it.

The two halves are apart so that a step's rows can be pooled in micro-batches, or on many ranks, and still
pass through batch norm once, together.
"""

from abc import ABC, abstractmethod
from typing import ClassVar, NamedTuple, Self

import torch
from torch import Tensor, nn

from branchfit.nn.dropout import scale_rate
from branchfit.nn.randomness import Dropout, Linear
from branchfit.spec import Spec


class Pooled(NamedTuple):
    vector: Tensor
    """[batch, width]"""
    weights: Tensor | None = None
    """Attention [batch, rows, tokens], in heads that have it."""
    features: Tensor | None = None
    """What was averaged [batch, tokens, width], in heads whose explanations need it."""
    penalty: Tensor | None = None
    """An extra loss [batch]."""
    scores: Tensor | None = None
    """What `weights` is the softmax of, [batch, tokens, rows]."""


class Attribution(NamedTuple):
    """The logits, as the sum over tokens of `contributions` [batch, tokens, outputs], plus `bias` [outputs]."""

    contributions: Tensor
    bias: Tensor


class BaseHeadSpec(Spec):
    has_linear_terms: ClassVar[bool] = False
    """Whether `nn/terms.py` adds to its logits."""
    rate_scale: ClassVar[float] = 1
    """Multiplies a schedule's rate for this head's weights."""
    least_steps: ClassVar[int] = 0
    """Under `schedule.min_steps=auto`."""
    kind: str

    @property
    def reads_class_names(self) -> bool:
        return False

    @property
    def may_hold_ngrams(self) -> bool:
        return True

    def sized(self, classes: int, width: int) -> Self:
        """With a number for each size that was left to the task and to the width of the states."""
        return self


class Head(nn.Module, ABC):
    explains: ClassVar[str]
    """What its explanations show, in a sentence for readers."""
    splits: ClassVar[bool] = False
    """Whether it has `attribute` and `part_logits`."""
    trains_packed: ClassVar[bool] = False
    """Whether it has `pool_packed`."""

    @abstractmethod
    def pool(self, states: Tensor, mask: Tensor) -> Pooled: ...

    def pool_packed(self, states: Tensor, lengths: Tensor) -> Tensor:
        """The vectors of `pool`, from texts' states laid end to end [tokens, width]."""
        raise NotImplementedError

    @abstractmethod
    def classify(self, vector: Tensor) -> Tensor: ...

    @abstractmethod
    def merge(self, earlier: Tensor, later: Tensor, share: Tensor) -> Tensor:
        """One text's vector [width] from those of two adjoining parts.

        `share` [rows] is the later part's share of the attention, or of the tokens in a head with none.
        """

    def weigh(self, pooled: Pooled, mask: Tensor) -> Tensor:
        """The weights to show [batch, rows, tokens]. Each row sums to 1."""
        assert pooled.weights is not None
        return pooled.weights

    def attribute(self, pooled: Pooled, mask: Tensor) -> Attribution | None:
        """Each token's share of the logits at inference, in heads that can give it exactly."""
        return None

    def part_logits(self, states: Tensor, attention: Tensor, is_last: Tensor) -> Tensor:
        """What a part of each text adds to its logits [batch, outputs].

        `attention` [batch, tokens] is the part's share of the whole text's, and `is_last` marks where that text ends.
        """
        raise NotImplementedError


def attend(scores: Tensor, mask: Tensor) -> Tensor:
    """Softmax of scores [batch, tokens, rows] over the real tokens, as [batch, rows, tokens]."""
    return scores.transpose(1, 2).masked_fill(~mask[:, None], -torch.inf).softmax(-1)


def last_state(states: Tensor, mask: Tensor) -> Tensor:
    return states[torch.arange(states.shape[0], device=states.device), mask.sum(1) - 1]


def mean_state(states: Tensor, mask: Tensor) -> Tensor:
    return ((mask / mask.sum(1, keepdim=True))[:, None] @ states)[:, 0]


def dense_block(inputs: int, outputs: int, dropout: float, drop_mult: float) -> nn.Sequential:
    return nn.Sequential(nn.BatchNorm1d(inputs), Dropout(scale_rate(dropout, drop_mult)), Linear(inputs, outputs))
