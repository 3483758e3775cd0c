"""The part of a long text that a head reads: its fields' openings, and the passages with the most evidence."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from .tokenizer import Ids

PASSAGE_TOKENS = 16
# Titles and first sentences usually say what a text is about.
OPENING_SHARE = 1 / 3
# That of a token of which nothing is known. A template's have less, so a text's own words come before them.
RARE_EVIDENCE = 0.1
FEWEST_TOKENS = 8

Positions = NDArray[np.int64]
Evidence = NDArray[np.float64]
_Span = TypeVar("_Span")


def best_positions(
    ids: Ids, evidence_of: Callable[[Ids], Evidence], most_tokens: int, field_marker: int | None
) -> Positions:
    """In order, and with the last token, which is the closing marker where there is one."""
    if len(ids) <= most_tokens:
        return np.arange(len(ids))
    # Only a token's first use counts, or a log's repeated lines would take all the room.
    distinct, first_uses = np.unique(ids, return_index=True)
    passages = np.arange(len(ids)) // PASSAGE_TOKENS
    scores = np.bincount(passages[first_uses], evidence_of(distinct), passages[-1] + 1)[passages]
    scores[_openings(ids, round(OPENING_SHARE * most_tokens), field_marker)] = np.inf
    scores[-1] = np.inf
    return np.sort(np.argsort(-scores, kind="stable")[:most_tokens])


def _openings(ids: Ids, tokens: int, field_marker: int | None) -> Positions:
    """The fields share so many `tokens` evenly, so a short one is read whole wherever it stands."""
    places = np.arange(len(ids))
    field_starts = np.maximum.accumulate(np.where(ids == field_marker, places, 0))
    return np.argsort(places - field_starts, kind="stable")[:tokens]


@dataclass(frozen=True)
class Excerpts:
    """How a head cuts any text down to so many `tokens`."""

    tokens: int
    ids: tuple[int, ...]
    """Sorted. They are tokens of the training texts."""
    evidence: tuple[float, ...]
    field_marker: int | None = None
    """The token that opens each field after the first."""

    def __post_init__(self) -> None:
        if self.tokens < FEWEST_TOKENS or len(self.ids) != len(self.evidence):
            raise ValueError("its excerpts are too short, or lack some evidence")

    def positions(self, ids: Ids) -> Positions:
        return best_positions(ids, self._evidence_of, self.tokens, self.field_marker)

    @cached_property
    def _table(self) -> tuple[NDArray[np.int64], Evidence]:
        """With a last entry that no token has."""
        return np.array([*self.ids, -1]), np.array([*self.evidence, RARE_EVIDENCE])

    def _evidence_of(self, distinct: Ids) -> Evidence:
        ids, evidence = self._table
        places = ids[:-1].searchsorted(distinct)
        return np.where(ids[places] == distinct, evidence[places], RARE_EVIDENCE)


def excerpted(texts: Sequence[Ids], excerpts: Excerpts | None) -> Sequence[Ids]:
    """What a head reads of each text. With no `excerpts` that is all of it."""
    return texts if excerpts is None else [ids[excerpts.positions(ids)] for ids in texts]


def with_spans(ids: Ids, spans: Sequence[_Span], excerpts: Excerpts | None) -> tuple[Ids, Sequence[_Span]]:
    """As `excerpted`, for one text that is to be explained."""
    if excerpts is None:
        return ids, spans
    positions = excerpts.positions(ids)
    return ids[positions], [spans[position] for position in positions.tolist()]
