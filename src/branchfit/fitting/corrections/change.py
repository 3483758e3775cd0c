"""What corrections add to a head. Only its linear terms change.

    logits′ = logits + W·z + b + Σ V(g)

z is the mean state, centred and made unit, and g are a few n-grams of the corrections.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from branchfit.fitting.calibration import round_as_saved
from branchfit.fitting.parts.ngrams import TfIdf, Vocabulary
from branchfit.fitting.summary import cluster
from branchfit.nn.readout import Outputs, Readout
from branchfit.nn.summary import Clusters, PackedClusters, Summary
from branchfit.nn.terms import unit_centred
from branchfit.tasks.base import Task
from branchfit.text.tokenizer import Ids

_FEWEST_FOR_A_CLUSTER = 4


class Corrections(NamedTuple):
    tokens: Sequence[Ids]
    outputs: Outputs
    """From the head that is to learn them."""
    targets: Tensor

    def rows(self, chosen: Sequence[int]) -> "Corrections":
        return Corrections([self.tokens[row] for row in chosen], self.outputs.rows(chosen), self.targets[list(chosen)])


class Change(NamedTuple):
    centre: Tensor
    weight: Tensor
    bias: Tensor
    keys: Tensor
    ngram_weight: Tensor

    def logits(self, outputs: Outputs, tokens: Sequence[Ids] | None = None) -> Tensor:
        """The new ones."""
        logits = padded(outputs.logits, len(self.bias)) + unit_centred(outputs.means, self.centre) @ self.weight
        if tokens is not None and len(self.keys):
            logits += presence(tokens, self.keys).times(self.ngram_weight)
        return logits + self.bias


def changed_readout(readout: Readout, change: Change) -> Readout:
    grown = readout.grown(len(change.bias))
    terms = grown.add_terms()
    scales = grown.calibration.view(2, -1)[0]
    terms.centre.copy_(change.centre)
    terms.mean_weight += change.weight.to(scales) / scales
    terms.bias += change.bias.to(scales) / scales
    terms.add_ngrams(change.keys, change.ngram_weight.to(scales) / scales)
    round_as_saved(grown)
    return grown


def changed_summary(
    summary: Summary, task: Task, given: Corrections, change: Change, unadapted: Outputs | None
) -> Summary:
    """With the clusters' new logits, and a cluster for each class's corrections, which a later update then keeps."""
    groups = task.memberships(given.targets).argmax(1)
    in_new_class = (groups >= given.outputs.logits.shape[1]) & (groups < len(task.labels))
    clustered = (groups.bincount()[groups] >= _FEWEST_FOR_A_CLUSTER) | in_new_class

    def with_corrections(old: Clusters, outputs: Outputs) -> Clusters:
        if not clustered.any():
            return old
        added = cluster(outputs.rows(clustered), groups[clustered], torch.ones(int(clustered.sum())), most=0)
        return old._replace(
            rows=torch.cat([old.rows, added.rows]), outputs=Outputs.joined([old.outputs, added.outputs])
        )

    plain = summary.unadapted
    if plain and unadapted:
        plain = Summary.of(
            PackedClusters.of(with_corrections(plain.clusters, unadapted.means_alone())), plain.evidence, 1
        )
    new = with_corrections(summary.clusters, given.outputs)
    packed = PackedClusters.of(new._replace(outputs=Outputs(change.logits(new.outputs), new.outputs.means)))
    stale = {"corrections": summary.evidence.corrections + len(groups), "predicted": ()}
    return Summary.of(packed, summary.evidence.model_copy(update=stale), len(task.labels), plain)


def presence(tokens: Sequence[Ids], keys: Tensor) -> TfIdf:
    """Which of these n-grams each text has."""
    return TfIdf(tokens, Vocabulary(keys, torch.zeros(len(keys))))


def padded(logits: Tensor, outputs: int, value: float = 0) -> Tensor:
    return functional.pad(logits, (0, outputs - logits.shape[1]), value=value)
