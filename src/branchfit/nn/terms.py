"""The linear terms that a hybrid head adds to its attention's logits.

    logits = s·attention + W·z + Σ x(g)·V(g) + b

z is the mean state, centred and made unit. x(g) is the TF-IDF of the n-gram g of token ids, made unit over the
n-grams that the head knows. Both norms are one number for a text, so each term is an exact sum over tokens. The terms
take no gradient steps: `fitting/parts/` solves for them once the attention is trained.

An n-gram from a correction has an IDF of 0. Its x is 1 and stands outside the norm, so adding it dilutes no other.
N-grams are found and counted in NumPy, whose calls take a fraction of PyTorch's time on one short text.
"""

from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional

from branchfit.nn.heads.base import mean_state

ORDERS = (1, 2)
# Odd, and small enough for a product with a key to stay in 63 bits.
_MULTIPLIER, _KEYS = 1_000_003_931, 2**31 - 1
_TINY = 1e-6
Array = NDArray[Any]
_Integers = TypeVar("_Integers", Array, Tensor)


def unit_centred(means: Tensor, centre: Tensor) -> Tensor:
    """z, from mean states [texts, width]."""
    return functional.normalize(means - centre, eps=_TINY)


def extended(keys: _Integers, ids: _Integers) -> _Integers:
    """The keys of n-grams, with one more token before each. The empty one has the key 0."""
    longer: _Integers = (keys * _MULTIPLIER + ids + 1) % _KEYS
    return longer


def ngram_keys(ids: Tensor, mask: Tensor) -> Tensor:
    """[batch, tokens, orders], on the CPU: a hash of the n-gram that ends at each token, or −1 where there is none."""
    tokens, found = ids.numpy(force=True).astype(np.int64), np.full((*ids.shape, len(ORDERS)), -1, np.int64)
    keys = np.zeros_like(tokens)
    for back in range(min(len(ORDERS), ids.shape[1])):
        keys = extended(keys[:, bool(back) :], tokens[:, : ids.shape[1] - back])
        found[:, back:, back] = keys
    found[~mask.numpy(force=True)] = -1
    return torch.from_numpy(found)


def tf_idf(counts: Array, idf: Array, rows: Array) -> Array:
    """x, from the count and the IDF of each n-gram in each text. `rows` says which text."""
    values = (1 + np.log(counts)) * idf
    lengths = np.sqrt(np.bincount(rows, values**2))[rows]
    unit: Array = np.divide(values, lengths, out=np.ones(len(values), np.float32), where=idf > 0)
    return unit


class Occurrences(NamedTuple):
    """The known n-grams of a batch, an item for each place where one ends."""

    rows: Tensor
    ends: Tensor
    orders: Tensor
    """Counted from 0."""
    shares: Tensor
    """[occurrences, outputs]: its n-gram's term, divided by that one's count in the text."""


class LinearTerms(nn.Module):
    attention_weight: Tensor
    centre: Tensor
    mean_weight: Tensor
    keys: Tensor
    """Sorted."""
    idf: Tensor
    ngram_weight: Tensor
    bias: Tensor

    def __init__(self, width: int, outputs: int) -> None:
        """New ones add nothing."""
        super().__init__()
        self.register_buffer("attention_weight", torch.ones(()))
        self.register_buffer("centre", torch.zeros(width))
        self.register_buffer("mean_weight", torch.zeros(width, outputs))
        self.register_buffer("keys", torch.zeros(0, dtype=torch.int32))
        self.register_buffer("idf", torch.zeros(0, dtype=torch.float16))
        self.register_buffer("ngram_weight", torch.zeros(0, outputs))
        self.register_buffer("bias", torch.zeros(outputs))

    def _load_from_state_dict(self, state: dict[str, Tensor], prefix: str, *rest: Any) -> None:
        # The number of n-grams is known only from the weights.
        if (keys := state.get(f"{prefix}keys")) is not None:
            for name in ("keys", "idf", "ngram_weight"):
                own = self.get_buffer(name)
                setattr(self, name, own.new_zeros(keys.numel(), *own.shape[1:]))
        super()._load_from_state_dict(state, prefix, *rest)

    @torch.no_grad()
    def forward(self, states: Tensor, ids: Tensor, mask: Tensor) -> Tensor:
        """[batch, outputs], without the bias."""
        logits: Tensor = unit_centred(mean_state(states, mask), self.centre) @ self.mean_weight
        if len(self.keys):
            found = self._occurrences(ids, mask)
            logits.index_add_(0, found.rows, found.shares)
        return logits

    def add_ngrams(self, keys: Tensor, weight: Tensor) -> None:
        """From corrections. One that is there already has its weight added to."""
        merged, places = torch.cat([self.keys, keys.to(self.keys)]).unique(return_inverse=True)
        weights = torch.cat([self.ngram_weight, weight.to(self.ngram_weight)])
        self.idf = self.idf.new_zeros(len(merged)).index_copy_(0, places[: len(self.keys)], self.idf)
        self.keys, self.ngram_weight = (
            merged,
            weights.new_zeros(len(merged), weight.shape[1]).index_add_(0, places, weights),
        )

    def counts(self, ids: Tensor, before: int) -> Tensor:
        """Of each known n-gram, in a part of one text. Its first `before` tokens belong to the part before."""
        if not len(self.keys):
            return ids.new_zeros(0)
        places, known = self._look_up(ids[None], torch.arange(len(ids), device=ids.device)[None] >= before)
        return torch.from_numpy(np.bincount(places[known], minlength=len(self.keys))).to(ids.device)

    def from_counts(self, mean: Tensor, counts: Tensor) -> Tensor:
        """As `forward`, from one text's mean state and `counts`."""
        [found] = counts.nonzero(as_tuple=True)
        own = tf_idf(counts[found].numpy(force=True), self.idf[found].numpy(force=True), np.zeros(len(found), int))
        values = torch.from_numpy(own).to(mean.device)
        return unit_centred(mean[None], self.centre)[0] @ self.mean_weight + values @ self.ngram_weight[found]

    def contributions(self, states: Tensor, ids: Tensor, mask: Tensor) -> Tensor:
        """[batch, tokens, outputs]"""
        by_state = self.mean_contributions(states, mean_state(states, mask), mask.sum(1))
        return by_state * mask[..., None] + self.ngram_contributions(ids, mask)

    def mean_contributions(self, states: Tensor, mean: Tensor, tokens: Tensor) -> Tensor:
        """[batch, tokens, outputs], for any states of texts that have this `mean` and so many `tokens`."""
        length: Tensor = (mean - self.centre).norm(dim=-1).clamp(min=_TINY)
        return (states - self.centre) @ self.mean_weight / (length * tokens)[:, None, None]

    def ngram_contributions(self, ids: Tensor, mask: Tensor) -> Tensor:
        """[batch, tokens, outputs]. An n-gram's tokens get equal parts of it."""
        parts = self.bias.new_zeros(*ids.shape, len(self.bias))
        if len(self.keys):
            rows, ends, orders, shares = self._occurrences(ids, mask)
            for back in range(len(ORDERS)):
                own = orders >= back
                parts.index_put_((rows[own], ends[own] - back), shares[own] / (orders[own, None] + 1), accumulate=True)
        return parts

    def _look_up(self, ids: Tensor, mask: Tensor) -> tuple[Array, Array]:
        """Each n-gram's place among the keys, and whether it has one."""
        known, keys = self.keys.numpy(force=True), ngram_keys(ids, mask).numpy().astype(np.int32)
        places = np.minimum(known.searchsorted(keys), len(known) - 1)
        return places, known[places] == keys

    def _occurrences(self, ids: Tensor, mask: Tensor) -> Occurrences:
        (places, found), known = self._look_up(ids, mask), len(self.keys)
        where, places = found.nonzero(), places[found]
        pairs, which, counts = np.unique(where[0] * known + places, return_inverse=True, return_counts=True)
        values = tf_idf(counts, self.idf.numpy(force=True)[pairs % known], pairs // known) / counts.astype(np.float32)
        rows, ends, orders, chosen, shares = (
            torch.as_tensor(part, device=ids.device) for part in (*where, places, values[which, None])
        )
        return Occurrences(rows, ends, orders, shares * self.ngram_weight.index_select(0, chosen))
