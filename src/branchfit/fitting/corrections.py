"""Teach a trained head some corrections, without its training rows. Only its linear terms change.

    logits′ = logits + W·z + b + Σ V(g)

W and b are fitted to the corrections, and to made-up rows that should keep their logits, drawn around the clusters of
the head's summary (pseudo-rehearsal: Robins, 1995). They carry what generalises. A correction that is then still in
doubt is remembered by a few of its rarest n-grams g, which other texts seldom have.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from branchfit.fitting.calibration import round_as_saved
from branchfit.fitting.hybrid.linear import minimise
from branchfit.fitting.hybrid.ngrams import TfIdf, count_ngrams
from branchfit.fitting.summary import cluster
from branchfit.nn.readout import Outputs, Readout
from branchfit.nn.summary import Clusters, PackedClusters, Summary
from branchfit.nn.terms import LinearTerms, ngram_keys, unit_centred
from branchfit.tasks.base import CERTAIN, Task
from branchfit.text.tokenizer import Ids

_REHEARSED, _REHEARSED_A_CLUSTER, _MOST_WEIGHT, _WEIGHT_WITH_NO_SUMMARY = 600, 15, 1000, 200
# A head is surer of its training rows than of new texts, so the made-up rows are softened.
_TEMPERATURE = 2
_STRENGTH, _NGRAM_STRENGTH = 20, 10
_USUAL_ODDS_OF_A_MISTAKE, _LEAST_WEIGHT = 0.2, 0.05
_AS_SURE, _ROWS_TO_OVERRULE = 0.7, 6
_IN_DOUBT, _NGRAMS_A_ROW, _MOST_REMEMBERED = 0.3, 8, 500
_FEWEST_FOR_A_CLUSTER = 4


class Corrections(NamedTuple):
    tokens: Sequence[Ids]
    outputs: Outputs
    """From the head that is to learn them."""
    targets: Tensor

    def rows(self, chosen: Sequence[int]) -> "Corrections":
        return Corrections([self.tokens[row] for row in chosen], self.outputs.rows(chosen), self.targets[list(chosen)])


class Change(NamedTuple):
    """What is added to a head's logits."""

    centre: Tensor
    weight: Tensor
    bias: Tensor
    keys: Tensor
    ngram_weight: Tensor

    def logits(self, outputs: Outputs, tokens: Sequence[Ids] | None = None) -> Tensor:
        """The new ones."""
        logits = _padded(outputs.logits, len(self.bias)) + unit_centred(outputs.means, self.centre) @ self.weight
        if tokens is not None and len(self.keys):
            logits += _presence(tokens, self.keys).times(self.ngram_weight)
        return logits + self.bias


def fit_change(readout: Readout, summary: Summary | None, task: Task, given: Corrections, ngrams: bool) -> Change:
    """`task` has any new classes after the readout's own."""
    outputs, centre = len(task.labels), _centre(readout, summary, given.outputs)
    rehearsed, kept_weights, overruled = _rehearsal(summary, task, given, centre)
    weights = _weights(task, given, overruled, float(kept_weights.sum()) / readout.outputs, ngrams)
    unit = task.starting_affine(given.targets)[0]
    start = functional.pad(
        torch.zeros(readout.outputs), (0, outputs - readout.outputs), value=float(rehearsed.logits.mean())
    )
    wanted, kept = task.certain_logits(given.targets), _padded(rehearsed.logits, outputs, -CERTAIN)
    both = Outputs.joined([given.outputs, rehearsed])
    features, before = (
        functional.pad(unit_centred(both.means, centre), (0, 1), value=1),
        _padded(both.logits, outputs) + start,
    )

    def loss(added: Tensor) -> Tensor:
        corrected, others = (before + unit * (features @ added)).split([len(wanted), len(kept)])
        return weights @ task.divergences(corrected, wanted) + kept_weights @ task.divergences(
            others, kept, _TEMPERATURE
        )

    solved = unit * minimise(loss, (features.shape[1], outputs), _STRENGTH)
    change = Change(centre, solved[:-1], solved[-1] + start, torch.zeros(0, dtype=torch.long), torch.zeros(0, outputs))
    return _remembering(change, readout.terms, task, given, unit) if ngrams else change


def changed_readout(readout: Readout, change: Change) -> Readout:
    grown = readout.grown(len(change.bias))
    terms, scales = grown.add_terms(), grown.calibration.view(2, -1)[0]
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
    groups, known = task.memberships(given.targets).argmax(1), summary.clusters.outputs.logits.shape[1]
    own = (groups.bincount()[groups] >= _FEWEST_FOR_A_CLUSTER) | ((groups >= known) & (groups < len(task.labels)))

    def with_corrections(old: Clusters, outputs: Outputs) -> Clusters:
        if not own.any():
            return old
        added = cluster(outputs.rows(own), groups[own], torch.ones(int(own.sum())), most=0)
        return old._replace(
            rows=torch.cat([old.rows, added.rows]), outputs=Outputs.joined([old.outputs, added.outputs])
        )

    if (plain := summary.unadapted) and unadapted:
        plain = Summary.of(
            PackedClusters.of(with_corrections(plain.clusters, unadapted.means_alone())), plain.evidence, 1
        )
    new = with_corrections(summary.clusters, given.outputs)
    packed = PackedClusters.of(new._replace(outputs=Outputs(change.logits(new.outputs), new.outputs.means)))
    stale = {"corrections": summary.evidence.corrections + len(groups), "predicted": ()}
    return Summary.of(packed, summary.evidence.model_copy(update=stale), len(task.labels), plain)


def _centre(readout: Readout, summary: Summary | None, outputs: Outputs) -> Tensor:
    if readout.terms:
        return readout.terms.centre.cpu()
    if summary:
        return summary.clusters.centre
    return readout.mean.cpu() if readout.layers_spec.standardise else outputs.means.mean(0)


def _rehearsal(
    summary: Summary | None, task: Task, given: Corrections, centre: Tensor
) -> tuple[Outputs, Tensor, Tensor]:
    """Made-up rows, their weights, and from 0 to 1 how far the cluster nearest to each correction is overruled."""
    generator, (logits, means) = torch.Generator().manual_seed(0), given.outputs
    if summary is None:
        # Nothing is known of the other texts, so they lie in any direction, and have any class.
        drawn = logits[torch.arange(_REHEARSED) % len(logits)]
        shuffled = drawn.gather(1, torch.rand(drawn.shape, generator=generator).argsort(1))
        anywhere = centre + torch.randn(_REHEARSED, len(centre), generator=generator)
        weights = torch.full([_REHEARSED], _WEIGHT_WITH_NO_SUMMARY / _REHEARSED)
        return Outputs(shuffled, anywhere), weights, torch.zeros(len(logits))
    clusters = summary.clusters
    each = max(_REHEARSED // len(clusters.rows), min(_REHEARSED_A_CLUSTER, 5 * _REHEARSED // len(clusters.rows)), 1)
    places = torch.arange(len(clusters.rows)).repeat(each)
    noisy = (
        own + spread * torch.randn(own.shape, generator=generator)
        for own, spread in zip(
            clusters.outputs.rows(places), (clusters.logit_spread, clusters.state_spread), strict=True
        )
    )
    nearest = clusters.nearest(means)[1]
    overruled = _overruled(clusters, task, given, nearest)
    rows = clusters.rows * (_MOST_WEIGHT / clusters.rows.sum()).clamp(max=1)
    return Outputs(*noisy), (rows * (1 - overruled) / each)[places], overruled[nearest]


def _overruled(clusters: Clusters, task: Task, given: Corrections, nearest: Tensor) -> Tensor:
    """For each cluster. A head is unsure where it errs.

    Many corrections of texts that it is as sure of as of their cluster say that the class now means something else.
    """
    own, logits = (_padded(of.outputs.logits, len(task.labels), -CERTAIN) for of in (given, clusters))
    answers, wanted = list(map(str, task.decide(logits))), task.certain_logits(given.targets)
    places = {answer: place for place, answer in enumerate(answers)}
    alike = torch.tensor([places[answer] for answer in answers])
    is_as_sure = task.divergences(own, wanted) > _AS_SURE * task.divergences(logits[nearest], wanted)
    votes = (2 * (task.doubts(logits[nearest], given.targets) > 0.5) - 1.0) * is_as_sure
    votes *= ~_has_new_class(task, given)
    against = (torch.zeros(len(alike)).index_add_(0, alike[nearest], votes).clamp(min=0) / _ROWS_TO_OVERRULE) ** 6
    return (against / (1 + against))[alike]


def _has_new_class(task: Task, given: Corrections) -> Tensor:
    return task.memberships(given.targets)[:, given.outputs.logits.shape[1] : len(task.labels)].sum(1) > 0


def _weights(task: Task, given: Corrections, overruled: Tensor, rows_a_class: float, ngrams: bool) -> Tensor:
    """People send mostly mistakes. At full weight those would push each boundary too far, into the other classes."""
    logits = _padded(given.outputs.logits, len(task.labels), -CERTAIN)
    is_new = _has_new_class(task, given)
    is_mistake = (task.doubts(logits, given.targets) > 0.5) & ~is_new
    expected = 1 + _USUAL_ODDS_OF_A_MISTAKE * int((~is_mistake & ~is_new).sum())
    lowered = min(1, max(_LEAST_WEIGHT, expected / max(1, int(is_mistake.sum())))) if ngrams else 1
    weights = torch.where(is_mistake, lowered + (1 - lowered) * overruled, 1)
    groups = task.memberships(given.targets).argmax(1)
    return weights.where(~is_new, (rows_a_class / groups.bincount()[groups]).clamp(min=1))


def _remembering(change: Change, terms: LinearTerms | None, task: Task, given: Corrections, unit: Tensor) -> Change:
    logits = change.logits(given.outputs)
    wanted = task.certain_logits(given.targets)
    in_doubt = (task.doubts(logits, given.targets) > _IN_DOUBT).nonzero()[-_MOST_REMEMBERED:, 0].tolist()
    taken = terms.keys[terms.idf > 0].cpu().long() if terms else change.keys
    keys = torch.cat([change.keys, *(_rarest_ngrams(given.tokens[row], taken) for row in in_doubt)]).unique()
    if not len(keys):
        return change
    present = _presence(given.tokens, keys)
    # An n-gram that several corrections have is likely to be common.
    scale = unit / present.pull(torch.ones(len(logits), 1))[:, None]
    solved = minimise(
        lambda added: task.divergences(logits + present.times(scale * added), wanted).sum(),
        (len(keys), len(task.labels)),
        _NGRAM_STRENGTH,
    )
    return change._replace(keys=keys, ngram_weight=scale * solved)


def _rarest_ngrams(tokens: Ids, taken: Tensor) -> Tensor:
    """Vocabularies list the commoner tokens first."""
    ids = torch.from_numpy(tokens).long()
    keys = ngram_keys(ids[None], torch.ones(1, len(ids), dtype=torch.bool))[0]
    rarity, free = torch.stack([ids, ids + ids.roll(1)], 1), (keys >= 0) & ~torch.isin(keys, taken)
    return keys[free][rarity[free].argsort(descending=True, stable=True)[:_NGRAMS_A_ROW]]


def _presence(tokens: Sequence[Ids], keys: Tensor) -> TfIdf:
    return TfIdf(count_ngrams(tokens), keys, torch.zeros(len(keys)))


def _padded(logits: Tensor, outputs: int, value: float = 0) -> Tensor:
    return functional.pad(logits, (0, outputs - logits.shape[1]), value=value)
