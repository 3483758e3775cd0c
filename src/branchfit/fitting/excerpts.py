"""Which tokens are evidence for a class, so that a bounded number of a long text's can be read.

A token's evidence is the χ² of the training texts that hold it against their classes, less what chance would give.
"""

from collections.abc import Sequence
from functools import partial

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from branchfit.fitting.schedule import Effort
from branchfit.runtime.excerpts import RARE_EVIDENCE, Evidence, Excerpts, Positions, best_positions
from branchfit.text.tokenizer import Ids

# On issue reports, reviews and abstracts, this many did as well as the whole texts, and 160 did not.
USUAL_TOKENS = 256
# Few texts are quick to read, and say too little of where the evidence is.
TOKENS_IN_ALL = 75_000
# A smaller saving is not worth the risk of passing over a word that matters.
MOST_SHARE_READ = 2 / 3
MOST_KEPT = 1000
_DECIMALS = 2


def excerpt_tokens(lengths: Sequence[int], effort: Effort) -> int | None:
    """The most that a head reads of a text, from its training texts' `lengths`. None stands for all."""
    most = max(USUAL_TOKENS, TOKENS_IN_ALL // len(lengths)) * (2 if effort == "best" else 1)
    return most if np.minimum(lengths, most).sum() <= MOST_SHARE_READ * sum(lengths) else None


class TokenCounts:
    """How many training texts of each class hold each token."""

    def __init__(self, texts: Sequence[Ids], memberships: NDArray[np.float32], field_marker: int | None = None) -> None:
        """`memberships` [texts, classes] shares each text out among the classes."""
        self._texts = texts
        self._field_marker = field_marker
        self._memberships = memberships
        self._totals = memberships.sum(0)
        distinct = [np.unique(ids) for ids in texts]
        self._ids, columns = np.unique(np.concatenate(distinct), return_inverse=True)
        starts = np.cumsum([0, *map(len, distinct)])
        holds = sparse.csr_array((np.ones(len(columns), np.float32), columns, starts))
        self._observed = holds.T @ memberships

    def positions(self, most_tokens: int) -> list[Positions]:
        """Of each training text. Its own class has no say, or its excerpt would be easier than a new text's."""
        return [
            best_positions(ids, partial(self._evidence_without, row), most_tokens, self._field_marker)
            for row, ids in enumerate(self._texts)
        ]

    def excerpts(self, most_tokens: int) -> Excerpts:
        """For new texts. It keeps the tokens that differ most from an unknown one."""
        evidence = _evidence(self._observed, self._totals).round(_DECIMALS)
        gaps = np.abs(evidence - RARE_EVIDENCE) * (self._observed.sum(1) > 1.5)
        kept = np.sort(np.argsort(-gaps, kind="stable")[: min(MOST_KEPT, np.count_nonzero(gaps))])
        return Excerpts(
            most_tokens, tuple(self._ids[kept].tolist()), tuple(evidence[kept].tolist()), self._field_marker
        )

    def _evidence_without(self, row: int, distinct: Ids) -> Evidence:
        own = self._memberships[row]
        return _evidence(self._observed[self._ids.searchsorted(distinct)] - own, self._totals - own)


def _evidence(observed: NDArray[np.float32], totals: NDArray[np.float32]) -> Evidence:
    """From the texts of each class that hold each token [tokens, classes], and all the texts of each class."""
    shares = observed.sum(1) / max(totals.sum(), 1)
    expected = shares[:, None] * totals
    # The 1 keeps a token of one or two texts from passing for evidence.
    beyond_chance = ((np.square(observed - expected) - expected) / (expected + 1)).sum(1, dtype=np.float64)
    evidence: Evidence = np.maximum(beyond_chance, 0) + RARE_EVIDENCE * (1 - shares)
    return evidence


def learned_positions(
    texts: Sequence[Ids], memberships: NDArray[np.float32], most_tokens: int, field_marker: int | None = None
) -> list[Positions]:
    """As `TokenCounts.positions`, with nothing counted if every text is short."""
    if max(map(len, texts)) <= most_tokens:
        return [np.arange(len(ids)) for ids in texts]
    return TokenCounts(texts, memberships, field_marker).positions(most_tokens)
