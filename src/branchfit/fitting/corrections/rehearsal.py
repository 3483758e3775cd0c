"""Made-up rows that stand for the training rows, and should keep their logits (pseudo-rehearsal: Robins, 1995)."""

from typing import NamedTuple

import torch
from torch import Tensor

from branchfit.nn.readout import Outputs
from branchfit.nn.summary import Clusters

_ROWS = 600
# With many clusters each gets this many, up to five times the rows in all.
_ROWS_A_CLUSTER = 15
_MOST_WEIGHT = 1000
_WEIGHT_WITH_NO_SUMMARY = 200


class Rehearsal(NamedTuple):
    outputs: Outputs
    weights: Tensor


def around_clusters(clusters: Clusters, released: Tensor) -> Rehearsal:
    """The `released` clusters are free to change."""
    generator = torch.Generator().manual_seed(0)
    count = len(clusters.rows)
    each = max(_ROWS // count, min(_ROWS_A_CLUSTER, 5 * _ROWS // count), 1)
    places = torch.arange(count).repeat(each)
    logits, means = clusters.outputs.rows(places)
    logits = logits + clusters.logit_spread * torch.randn(logits.shape, generator=generator)
    means = means + clusters.state_spread * torch.randn(means.shape, generator=generator)
    rows = clusters.rows * (_MOST_WEIGHT / clusters.rows.sum()).clamp(max=1)
    return Rehearsal(Outputs(logits, means), (rows * ~released / each)[places])


def anywhere(logits: Tensor, centre: Tensor) -> Rehearsal:
    """With no summary, other texts lie in any direction, and have the corrections' `logits` in any order."""
    generator = torch.Generator().manual_seed(0)
    drawn = logits[torch.arange(_ROWS) % len(logits)]
    shuffled = drawn.gather(1, torch.rand(drawn.shape, generator=generator).argsort(1))
    means = centre + torch.randn(_ROWS, len(centre), generator=generator)
    return Rehearsal(Outputs(shuffled, means), torch.full([_ROWS], _WEIGHT_WITH_NO_SUMMARY / _ROWS))
