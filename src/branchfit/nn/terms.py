"""The linear terms that a hybrid head adds to its attention's logits.

    logits = s·attention + W·z + Σ x(g)·V(g) + b

z is the mean state, centred and made unit. x(g) is the TF-IDF of the n-gram g of token ids, made unit over the
n-grams that the head knows. Both norms are one number for a text, so each term is an exact sum over tokens. The terms
take no gradient steps: `fitting/hybrid/` solves for them once the attention is trained.

An n-gram from a correction has an IDF of 0. Its x is 1 and stands outside the norm, so adding it dilutes no other.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from branchfit.nn.heads.base import mean_state

ORDERS = (1, 2)
# Odd, and small enough for a product with a key to stay in 63 bits.
_MULTIPLIER, _KEYS = 1_000_003_931, 2**31 - 1
_TINY = 1e-6


def unit_centred(means: Tensor, centre: Tensor) -> Tensor:
    """z, from mean states [texts, width]."""
    return functional.normalize(means - centre, eps=_TINY)


def ngram_keys(ids: Tensor, mask: Tensor) -> Tensor:
    """[batch, tokens, orders]: a hash of the n-gram that ends at each token, or −1 where there is none."""
    keys, found = torch.zeros_like(ids), []
    for order in ORDERS:
        keys = (keys * _MULTIPLIER + ids.roll(order - 1, 1) + 1) % _KEYS
        found.append(keys.where(mask & (torch.arange(ids.shape[1], device=ids.device) >= order - 1), -1))
    return torch.stack(found, -1)


def tf_idf(counts: Tensor, idf: Tensor, rows: Tensor, texts: int) -> Tensor:
    """x, from the count and the IDF of each n-gram in each text. `rows` says which text."""
    values = (1 + counts.log()) * idf
    return (values / values.new_zeros(texts).index_add_(0, rows, values.square()).sqrt()[rows]).where(idf > 0, 1)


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
        return places[known].bincount(minlength=len(self.keys))

    def from_counts(self, mean: Tensor, counts: Tensor) -> Tensor:
        """As `forward`, from one text's mean state and `counts`."""
        [found] = counts.nonzero(as_tuple=True)
        values = tf_idf(counts[found], self.idf[found].float(), torch.zeros_like(found), 1)
        return unit_centred(mean[None], self.centre)[0] @ self.mean_weight + values @ self.ngram_weight[found]

    def contributions(self, states: Tensor, ids: Tensor, mask: Tensor) -> Tensor:
        """[batch, tokens, outputs]. An n-gram's tokens get equal parts of it."""
        length = (mean_state(states, mask) - self.centre).norm(dim=-1).clamp(min=_TINY)
        by_token = (states - self.centre) @ self.mean_weight / length[:, None, None]
        parts: Tensor = by_token * (mask / mask.sum(1, keepdim=True))[..., None]
        if len(self.keys):
            rows, ends, orders, shares = self._occurrences(ids, mask)
            for back in range(len(ORDERS)):
                own = orders >= back
                parts.index_put_((rows[own], ends[own] - back), shares[own] / (orders[own, None] + 1), accumulate=True)
        return parts

    def _look_up(self, ids: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
        """Each n-gram's place among the keys, and whether it has one."""
        keys = ngram_keys(ids, mask).int()
        places = torch.searchsorted(self.keys, keys).clamp_(max=len(self.keys) - 1)
        return places, self.keys[places] == keys

    def _occurrences(self, ids: Tensor, mask: Tensor) -> Occurrences:
        (places, found), known = self._look_up(ids, mask), len(self.keys)
        rows, ends, orders = found.nonzero(as_tuple=True)
        places = places[rows, ends, orders]
        pairs, which, counts = (rows * known + places).unique(return_inverse=True, return_counts=True)
        values = tf_idf(counts, self.idf[pairs % known].float(), pairs // known, len(ids)) / counts
        return Occurrences(rows, ends, orders, values[which, None] * self.ngram_weight[places])
