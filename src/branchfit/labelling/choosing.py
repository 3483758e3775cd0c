"""Which rows to ask a person about.

    gain(x) = u(x) · Σⱼ u(j)² (xᵀΣzⱼ)² ÷ (xᵀΣx + σ²)        Σ = (I + ZᵀZ ÷ σ²)⁻¹

That is how much a label for x would narrow a linear model's answers on the other rows j, given the labelled rows Z
(Cohn et al., 1996). u is 1 less the margin. While labels are few it is 1, so typical rows come first. Each choice joins
Z, so the next is unlike it. While some classes are rare, every third row is instead the likeliest to be one of those.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from branchfit.tasks.base import Classes

_NOISE, _NEAR_REPEAT = 0.5, 0.95
_TYPICAL_ROWS, _ROWS_BEFORE_SEEKING = 10, 20
_TYPICAL_CANDIDATES, _UNCERTAIN_CANDIDATES, _CANDIDATES_A_CLASS, _RARE_CANDIDATES = 1000, 150, 5, 50
_RARE_SHARE, _RARE_TURN = 0.3, 3


class Opinion(NamedTuple):
    task: Classes
    logits: Tensor
    """Of the rows to choose from."""
    counts: Tensor
    """The labelled rows of each class."""


def choose(vectors: Tensor, labelled: Tensor, opinion: Opinion | None, count: int) -> list[int]:
    """Positions in `vectors`, best first. They are unit vectors in a random order, and `labelled` holds others'."""
    uncertainty, rarity, considered = torch.ones(len(vectors)), None, _TYPICAL_CANDIDATES
    if opinion and len(labelled) >= _TYPICAL_ROWS:
        uncertainty, rarity = 1 - opinion.task.margins(opinion.logits), _rarity(opinion, len(labelled))
        considered = max(_UNCERTAIN_CANDIDATES, _CANDIDATES_A_CLASS * min(len(opinion.counts), 200))
    rows = uncertainty.argsort(descending=True, stable=True)[: max(considered, 2 * count)]
    if rarity is not None:
        rows = torch.cat([rows, rarity.argsort(descending=True)[: max(_RARE_CANDIDATES, count)]]).unique()
    own, weighted = vectors[rows], vectors * uncertainty[:, None]
    precision = torch.eye(own.shape[1]) + labelled.T @ labelled / _NOISE
    spread, scatter = torch.linalg.solve(precision, own.T).T.contiguous(), weighted.T @ weighted  # xᵀΣ, and Σⱼ u²zzᵀ
    reach = spread @ scatter
    repeats = (own @ labelled.T > _NEAR_REPEAT).any(1)
    chosen: list[int] = []
    for turn in range(len(labelled), len(labelled) + min(count, len(rows))):
        variance = (spread * own).sum(1)
        others = (reach * spread).sum(1) - (uncertainty[rows] * variance).square()
        gain = uncertainty[rows] * others / (variance + _NOISE)
        if rarity is not None and turn % _RARE_TURN == 0:
            gain = rarity[rows]
        gain = gain.where(~repeats, gain / (1 + gain.abs()) - 2).index_fill(0, torch.tensor(chosen).long(), -torch.inf)
        chosen.append(best := int(gain.argmax()))
        repeats |= own @ own[best] > _NEAR_REPEAT
        shares = spread @ own[best] / (variance[best] + _NOISE)
        spread, reach = spread - shares.outer(spread[best]), reach - shares.outer(reach[best])
    return list(rows[chosen].tolist())


def _rarity(opinion: Opinion, labelled: int) -> Tensor | None:
    """Each row's chance to be of a rare class, in which the rarer count for more."""
    rare = opinion.counts < _RARE_SHARE * opinion.counts.max()
    if labelled < _ROWS_BEFORE_SEEKING or not rare.any():
        return None
    return opinion.task.probabilities(opinion.logits) @ (rare / (opinion.counts + 1))
