"""Choose and weigh a hybrid head's n-grams."""

import copy
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from branchfit.data.batches import TOKEN_BUDGET, padded
from branchfit.fitting.parts.linear import Likelihood, solve
from branchfit.nn.terms import ngram_keys, tf_idf
from branchfit.runtime.batches import micro_batches
from branchfit.text.tokenizer import Ids

_STRENGTH = 30
# The first fit takes this many for each that is kept. It finds those that add most beside the others.
_CANDIDATES = 4
_KEY_BITS = 31


class Counts(NamedTuple):
    """An item for each n-gram of each text, in the order of the texts."""

    rows: Tensor
    keys: Tensor
    counts: Tensor
    texts: int


class Ngrams(NamedTuple):
    keys: Tensor
    """Sorted."""
    idf: Tensor
    weight: Tensor
    bias: Tensor

    def logits(self, counts: Counts) -> Tensor:
        return TfIdf(counts, self.keys, self.idf).times(self.weight) + self.bias


def count_ngrams(tokens: Sequence[Ids]) -> Counts:
    found = []
    for positions in micro_batches([len(ids) for ids in tokens], TOKEN_BUDGET):
        keys = ngram_keys(*padded([tokens[at] for at in positions], torch.device("cpu")))
        found.append((torch.tensor(positions)[:, None, None] << _KEY_BITS | keys)[keys >= 0])
    pairs, counts = torch.cat(found).unique(return_counts=True)
    return Counts(pairs >> _KEY_BITS, pairs % (1 << _KEY_BITS), counts, len(tokens))


def fit_ngrams(counts: Counts, likelihood: Likelihood, most: int) -> Ngrams:
    keys, texts_with = counts.keys.unique(return_counts=True)
    # Rounded as the head keeps it.
    idf = (1 + ((1 + counts.texts) / (1 + texts_with)).log()).half().float()
    if len(keys) > _CANDIDATES * most:
        pull = TfIdf(counts, keys, idf).pull(likelihood.residuals())
        kept = pull.topk(_CANDIDATES * most).indices.sort().values
        keys, idf = keys[kept], idf[kept]
    features = TfIdf(counts, keys, idf)
    weight, bias = solve(features.times, len(keys), likelihood, _STRENGTH)
    if len(keys) > most:
        kept = (weight.norm(dim=1) * features.pull(torch.ones(counts.texts, 1))).topk(most).indices.sort().values
        keys, idf = keys[kept], idf[kept]
        weight, bias = solve(TfIdf(counts, keys, idf).times, len(keys), likelihood, _STRENGTH)
    return Ngrams(keys, idf, weight, bias)


class TfIdf:
    """The sparse matrix [texts, n-grams] of TF-IDF."""

    def __init__(self, counts: Counts, keys: Tensor, idf: Tensor) -> None:
        known = torch.isin(counts.keys, keys)
        rows, columns = counts.rows[known].numpy(), torch.searchsorted(keys, counts.keys[known]).numpy()
        values = tf_idf(counts.counts[known].numpy(), idf.numpy()[columns], rows)
        self._matrix = sparse.csr_array((values, (rows, columns)), (counts.texts, len(keys)))

    def times(self, weight: Tensor) -> Tensor:
        product: Tensor = _SparseProduct.apply(weight, self._matrix)
        return product

    def narrowed(self, most: int) -> tuple[Tensor, "TfIdf"]:
        """The columns that these texts use most, and the matrix of those alone."""
        uses = np.bincount(self._matrix.indices)
        used, other = np.sort(np.argsort(-uses, kind="stable")[: min(most, np.count_nonzero(uses))]), copy.copy(self)
        other._matrix = self._matrix[:, used]
        return torch.from_numpy(used), other

    def pull(self, by_row: Tensor) -> Tensor:
        """The length of each n-gram's column times [texts, outputs]. Taking an output at a time saves memory."""
        return torch.as_tensor(sum(np.square(self._matrix.T @ output) for output in by_row.numpy().T)).sqrt()


class _SparseProduct(torch.autograd.Function):
    """PyTorch's own sorts the entries again for every gradient."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor, matrix: Any) -> Tensor:
        ctx.matrix = matrix
        return torch.from_numpy(matrix @ weight.detach().numpy())

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor, None]:
        return torch.from_numpy(ctx.matrix.T @ upstream[0].numpy()), None
