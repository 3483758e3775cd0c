"""The linear terms of `nn/terms.py` as a module to trace.

ONNX has no sorted search, and a trace takes no sizes that depend on the data. So the search is written out, and a text
has a count for every n-gram that the head knows.
"""

import math

import torch
from torch import Tensor
from torch.nn import functional

from branchfit.nn.heads.base import mean_state
from branchfit.nn.terms import ORDERS, LinearTerms, extended, unit_centred

_ABOVE_EVERY_KEY = 2**31
# Each round of the search narrows it this many times. Few rounds make a small graph, which is quick to trace.
_BRANCHES = 16
_TINY = 1e-6


class OnnxTerms(LinearTerms):
    """Its methods take `places` for ids, so that a graph searches only once."""

    def __init__(self, terms: LinearTerms) -> None:
        super().__init__(*terms.mean_weight.shape)
        self.load_state_dict(terms.state_dict())
        self.unknown = len(terms.keys)
        """The place of every n-gram that the head does not know. It weighs nothing."""
        self.keys = functional.pad(terms.keys.long(), (0, 1), value=_ABOVE_EVERY_KEY)
        rounds = math.ceil(self.unknown.bit_length() / math.log2(_BRANCHES))
        self._strides = [_BRANCHES**power for power in reversed(range(rounds))]
        self.idf = functional.pad(terms.idf.float(), (0, 1))
        self.ngram_weight = functional.pad(terms.ngram_weight, (0, 0, 0, 1))

    def places(self, ids: Tensor, mask: Tensor) -> Tensor:
        """[batch, tokens, orders], of the n-gram that ends at each token."""
        keys, by_order = torch.zeros_like(ids), []
        for order in ORDERS:
            keys = extended(keys, ids.roll(order - 1, 1))
            by_order.append(keys.where(mask & (torch.arange(ids.shape[1]) >= order - 1), -1))
        keys = torch.stack(by_order, -1)
        places = torch.zeros_like(keys)
        for stride in self._strides:
            probes = places[..., None] + torch.arange(stride - 1, (_BRANCHES - 1) * stride, stride)
            is_below = self.keys[probes.clamp(max=self.unknown)] < keys[..., None]
            places = places + stride * is_below.sum(-1)
        return places.where(self.keys[places] == keys, self.unknown)

    def dense_counts(self, places: Tensor) -> Tensor:
        """[batch, n-grams]"""
        places = places.flatten(1)
        return torch.zeros(places.shape[0], self.unknown + 1).scatter_add(1, places, torch.ones_like(places).float())

    def forward(self, states: Tensor, places: Tensor, mask: Tensor) -> Tensor:
        return self.from_counts(mean_state(states, mask), self.dense_counts(places))

    def from_counts(self, mean: Tensor, counts: Tensor) -> Tensor:
        """For a batch."""
        return unit_centred(mean, self.centre) @ self.mean_weight + self._tf_idf(counts) @ self.ngram_weight

    def ngram_contributions(self, places: Tensor, mask: Tensor) -> Tensor:
        """For a batch of one text."""
        parts = torch.zeros(())
        counts = self.dense_counts(places)
        each = (self._tf_idf(counts) / counts.clamp(min=1))[0]
        for index, order in enumerate(ORDERS):
            ending = places[0, :, index]
            shares = each[ending][:, None] * self.ngram_weight[ending] / order
            # No n-gram ends before it can start, so only zeros roll around to the end.
            parts = parts + sum((shares.roll(-back, 0) for back in range(1, order)), shares)
        return parts[None]

    def _tf_idf(self, counts: Tensor) -> Tensor:
        occurs = (counts > 0).float()
        values = occurs * (1 + counts.clamp(min=1).log()) * self.idf
        return functional.normalize(values, eps=_TINY).where(self.idf > 0, occurs)
