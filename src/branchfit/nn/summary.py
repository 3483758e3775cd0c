"""What a head remembers of its training rows: enough to review, to notice novel texts, and to learn corrections.

It holds no text and no token. The rows are kept as clusters, each with its mean state and its mean logits.

    distance = 1 − the largest cosine of a text's mean state to a cluster's
    novelty = distance / the 95th centile of the held-out rows' distances
"""

from dataclasses import dataclass, replace
from operator import not_
from typing import NamedTuple, Self

import torch
from pydantic import Field, NonNegativeInt, PositiveFloat
from torch import Tensor
from torch.nn import functional

from branchfit.nn.readout import Outputs
from branchfit.spec import Spec

# Four bits for each number of a mean state, and a few logits, so that the file grows little with the classes.
_LEVELS, _LOGITS_KEPT = 7, 4


class CutOff(NamedTuple):
    confidence: float
    kept: NonNegativeInt
    """The held-out rows that are at least as confident, and not novel."""
    wrong: NonNegativeInt


class WordlessEvidence(Spec):
    """The same held-out rows, as the head answers them without its n-grams. That is how it is shared."""

    rows: NonNegativeInt
    scores: dict[str, float]
    predicted: tuple[NonNegativeInt, ...]
    cut_offs: tuple[CutOff, ...]
    label_cut_offs: tuple[CutOff, ...] = Field((), exclude_if=not_)


class Evidence(Spec):
    """From rows that the head did not learn."""

    rows: NonNegativeInt
    novel_distance: PositiveFloat
    novel_rows: NonNegativeInt
    predicted: tuple[NonNegativeInt, ...] = ()
    """The rows expected of each class: the sum of its probabilities. If the head learned the classes' shares from
    unlabelled rows, it is over those and the training rows."""
    cut_offs: tuple[CutOff, ...] = ()
    """From the highest confidence down. There are none if no row was held out."""
    label_cut_offs: tuple[CutOff, ...] = Field((), exclude_if=not_)
    """Under `multi_label`, the same of the labels that were given, each by its own probability."""
    corrections: NonNegativeInt = 0
    """Those that the head has learned since."""
    wordless: WordlessEvidence | None = None


class Clusters(NamedTuple):
    rows: Tensor
    outputs: Outputs
    """Each cluster's mean."""
    state_spread: Tensor
    """[width]: of the rows around their clusters."""
    logit_spread: Tensor

    @property
    def centre(self) -> Tensor:
        return self.rows @ self.outputs.means / self.rows.sum()

    def distances(self, means: Tensor) -> Tensor:
        """Each text's, to the nearest cluster."""
        cosines = (functional.normalize(means) @ functional.normalize(self.outputs.means).T).amax(1)
        return (1 - cosines).clamp(min=0)


class PackedClusters(NamedTuple):
    """As a file holds them. Each is a vector, so that no further rounding applies."""

    states: Tensor
    """The centre, then the spread."""
    codes: Tensor
    """Each cluster's offset from the centre, two numbers to a byte."""
    top_classes: Tensor
    numbers: Tensor
    """The logits' spread. Then each cluster's rows, step of its codes, mean of its lower logits, and top logits."""

    @classmethod
    def of(cls, clusters: Clusters) -> Self:
        (logits, means), centre = clusters.outputs, clusters.centre.half()
        offsets = functional.pad(means - centre, (0, means.shape[1] % 2))
        step = offsets.abs().amax(1, keepdim=True).clamp(min=1e-12) / _LEVELS
        codes = ((offsets / step).round() + _LEVELS).to(torch.uint8)
        top, classes = logits.topk(min(_LOGITS_KEPT, logits.shape[1]))
        others = (logits.sum(1) - top.sum(1)) / max(1, logits.shape[1] - _LOGITS_KEPT)
        numbers = torch.cat([clusters.rows[:, None], step, others[:, None], top], 1)
        return cls(
            torch.cat([centre, clusters.state_spread.half()]),
            (codes[:, ::2] << 4 | codes[:, 1::2]).flatten(),
            classes.short().flatten(),
            torch.cat([clusters.logit_spread[None], numbers.flatten()]),
        )

    def unpacked(self, outputs: int) -> Clusters:
        centre, spread = self.states.float().view(2, -1)
        numbers = self.numbers[1:].view(-1, 3 + min(_LOGITS_KEPT, outputs))
        codes = torch.stack([self.codes >> 4, self.codes & 15], 1).view(len(numbers), -1)[:, : len(centre)]
        means = centre + (codes.float() - _LEVELS) * numbers[:, 1:2]
        classes = self.top_classes.long().view(len(numbers), -1)
        logits = numbers[:, 2:3].repeat(1, outputs).scatter(1, classes, numbers[:, 3:])
        return Clusters(numbers[:, 0], Outputs(logits, means), spread, self.numbers[0])


@dataclass(frozen=True)
class Summary:
    packed: PackedClusters
    clusters: Clusters
    evidence: Evidence
    unadapted: "Summary | None" = None
    """Of the mean states without the head's adapter, which draws even off-topic texts towards a class."""

    @classmethod
    def of(cls, packed: PackedClusters, evidence: Evidence, outputs: int, unadapted: "Summary | None" = None) -> Self:
        return cls(packed, packed.unpacked(outputs), evidence, unadapted)

    def unmeasured(self) -> Self:
        """Without what rests on the held-out rows' labels being true."""
        kept = {name: getattr(self.evidence, name) for name in ("rows", "novel_distance", "novel_rows", "predicted")}
        return replace(self, evidence=Evidence(**kept))

    def novelty(self, outputs: Outputs) -> Tensor:
        """A text is novel if this is over 1."""
        return self.clusters.distances(outputs.means) / self.evidence.novel_distance
