"""N-grams: a linear model on the TF-IDF of single tokens and pairs of tokens.

    logits = Σ x(g)·V(g) + b        x(g) ∝ (1 + log count(g)) · idf(g)

x has a length of 1 over the n-grams g of the vocabulary.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from branchfit.fitting.parts.linear import ITERATIONS, Likelihood, fit_linear
from branchfit.nn.terms import ORDERS, Array, ngram_keys, tf_idf
from branchfit.text.tokenizer import Ids

INVERSE_REGULARISATION = 30
# Pruning first fits this many for each that is kept, to find those that add most beside the others.
CANDIDATES = 4
# The solver holds a dozen copies of these. With more, the gradients alone choose.
MOST_CANDIDATE_WEIGHTS = 5_000_000
KEY_BITS = 31
# A label's weights start at its name's x, times this.
NAME_WEIGHT = 25


class Vocabulary(NamedTuple):
    keys: Tensor
    """The n-grams' hashes, sorted."""
    idf: Tensor

    @classmethod
    def of(cls, tokens: Sequence[Ids], min_texts: int = 1) -> "Vocabulary":
        """The n-grams that occur in at least `min_texts` of these texts."""
        keys, n_texts = map(torch.from_numpy, np.unique(_count_ngrams(tokens)[1], return_counts=True))
        # Rounded as the head keeps it.
        idf = (1 + ((1 + len(tokens)) / (1 + n_texts)).log()).half().float()
        return cls(keys[n_texts >= min_texts], idf[n_texts >= min_texts])

    def top(self, scores: Tensor, size: int) -> "Vocabulary":
        """At most `size` n-grams: those with the highest scores."""
        kept = scores.topk(min(size, len(scores))).indices.sort().values
        return Vocabulary(self.keys[kept], self.idf[kept])


class Ngrams(NamedTuple):
    vocabulary: Vocabulary
    weight: Tensor
    bias: Tensor

    def logits(self, tokens: Sequence[Ids]) -> Tensor:
        return TfIdf(tokens, self.vocabulary).times(self.weight) + self.bias


def fit_ngrams(
    tokens: Sequence[Ids], likelihood: Likelihood, vocabulary: Vocabulary, iterations: int = ITERATIONS
) -> Ngrams:
    """From the tokens of the likelihood's rows. The vocabulary may come from other texts."""
    matrix = TfIdf(tokens, vocabulary).matrix
    # An n-gram that these rows lack would get no weight, and only slow the solver.
    used = np.unique(matrix.indices)
    product = partial(_SparseProduct.apply, matrix[:, used])
    weight = torch.zeros(len(vocabulary.keys), likelihood.offset.shape[-1])
    weight[used], bias = fit_linear(product, len(used), likelihood, INVERSE_REGULARISATION, iterations)
    return Ngrams(vocabulary, weight, bias)


def fit_ngrams_from_names(tokens: Sequence[Ids], names: Sequence[Ids], likelihood: Likelihood, size: int) -> Ngrams:
    """At most `size` n-grams. The penalty draws each label's weights towards its name's n-grams, and not to 0.

    A rare label's few rows may never use the words of its name. Where the rows belie a word, its weight goes.
    """
    name_keys = Vocabulary.of(names).keys
    if 2 * len(name_keys) > size:
        return fit_ngrams(tokens, likelihood, pruned_vocabulary(tokens, likelihood, size))
    of_texts = pruned_vocabulary(tokens, likelihood, size - len(name_keys))
    keys, idf = Vocabulary.of([*tokens, *names])
    is_kept = torch.isin(keys, torch.cat([of_texts.keys, name_keys]))
    vocabulary = Vocabulary(keys[is_kept], idf[is_kept])
    of_names = torch.from_numpy(TfIdf(names, vocabulary).matrix.toarray())
    start = NAME_WEIGHT * (of_names - of_names.mean(0)).T
    from_start = replace(likelihood, offset=likelihood.offset + TfIdf(tokens, vocabulary).times(start))
    change = fit_ngrams(tokens, from_start, vocabulary)
    return change._replace(weight=start + change.weight)


def pruned_vocabulary(tokens: Sequence[Ids], likelihood: Likelihood, size: int) -> Vocabulary:
    """At most `size` n-grams of the likelihood's rows: those that move their logits most."""
    vocabulary = Vocabulary.of(tokens)
    candidates = max(size, min(CANDIDATES * size, MOST_CANDIDATE_WEIGHTS // len(likelihood.offset)))
    if len(vocabulary.keys) > candidates:
        gradients = TfIdf(tokens, vocabulary).column_norms(likelihood.residuals())
        vocabulary = vocabulary.top(gradients, candidates)
    if len(vocabulary.keys) > size:
        weights = fit_ngrams(tokens, likelihood, vocabulary).weight.norm(dim=1)
        usage = TfIdf(tokens, vocabulary).column_norms(torch.ones(len(tokens), 1))
        vocabulary = vocabulary.top(weights * usage, size)
    return vocabulary


class TfIdf:
    """x, as a sparse matrix [texts, n-grams]."""

    def __init__(self, tokens: Sequence[Ids], vocabulary: Vocabulary) -> None:
        rows, keys, counts = _count_ngrams(tokens)
        columns = vocabulary.keys.numpy().searchsorted(keys)
        known = np.append(vocabulary.keys.numpy(), -1)[columns] == keys
        values = tf_idf(counts[known], vocabulary.idf.numpy()[columns[known]], rows[known])
        self.matrix = sparse.csr_array((values, (rows[known], columns[known])), (len(tokens), len(vocabulary.keys)))

    def times(self, weight: Tensor) -> Tensor:
        product: Tensor = _SparseProduct.apply(self.matrix, weight)
        return product

    def column_norms(self, by_text: Tensor) -> Tensor:
        """For each n-gram, the length of its column times [texts, outputs]. Taking an output at a time saves memory."""
        return torch.as_tensor(sum(np.square(self.matrix.T @ output) for output in by_text.numpy().T)).sqrt()


def _count_ngrams(tokens: Sequence[Ids]) -> tuple[Array, Array, Array]:
    """For each distinct n-gram of each text: the text's row, the key and the count."""
    lengths = np.array([len(ids) for ids in tokens])
    rows = np.arange(len(tokens)).repeat(lengths)
    ids = torch.from_numpy(np.concatenate(tokens))[None]
    keys = ngram_keys(ids, torch.ones_like(ids, dtype=torch.bool))[0].numpy()
    # The texts lie end to end, and no n-gram may reach back into the one before.
    tokens_so_far = np.arange(len(rows)) + 1 - (lengths.cumsum() - lengths)[rows]
    inside = tokens_so_far[:, None] >= ORDERS
    pairs, counts = np.unique((rows[:, None] << KEY_BITS | keys)[inside], return_counts=True)
    return pairs >> KEY_BITS, pairs % (1 << KEY_BITS), counts


class _SparseProduct(torch.autograd.Function):
    """PyTorch's own sorts the entries again for every gradient."""

    @staticmethod
    def forward(ctx: Any, matrix: Any, weight: Tensor) -> Tensor:
        ctx.matrix = matrix
        return torch.from_numpy(matrix @ weight.detach().numpy())

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> tuple[None, Tensor]:
        return None, torch.from_numpy(ctx.matrix.T @ upstream[0].numpy())
