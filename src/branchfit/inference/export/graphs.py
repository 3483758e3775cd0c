"""The file's graphs as modules to trace: the whole classifier, its head reading a text part by part, its n-grams."""

import torch
from torch import Tensor, nn

from branchfit.inference.export.encoders import OnnxEncoder
from branchfit.inference.export.terms import OnnxTerms
from branchfit.nn.heads.base import Pooled
from branchfit.nn.layers import Join
from branchfit.nn.terms import ORDERS
from branchfit.store.head import SavedHead

STATES = "states"
"""The value in the classifier's graph that the head's graph takes."""
_NO_MASS = -1e30


class _OnnxHead(nn.Module):
    def __init__(self, head: SavedHead) -> None:
        super().__init__()
        self.task = head.description.task
        # A copy, since its parts are replaced.
        self.readout = head.readout.grown(head.readout.outputs)
        self.terms = self.readout.terms = OnnxTerms(head.readout.terms) if head.readout.terms else None

    def pool(self, states: Tensor, mask: Tensor) -> Pooled:
        return self.readout.head.pool(self.readout.standardised(states), mask)

    def with_offset(self, logits: Tensor) -> Tensor:
        return logits.double() + torch.tensor(self.task.offset, dtype=torch.float64) if self.task.offset else logits


class OnnxClassifier(_OnnxHead):
    def __init__(self, encoder: OnnxEncoder, head: SavedHead) -> None:
        super().__init__(head)
        self.encoder = encoder

    def forward(self, ids: Tensor, mask: Tensor) -> dict[str, Tensor]:
        states = self.readout.join(self.encoder(ids, mask))
        vector = self.pool(states, mask).vector
        if terms := self.terms:
            vector = torch.cat([vector, terms(states, terms.places(ids, mask), mask)], 1)
        logits = self.readout.classify(vector)
        probabilities = {"probabilities": self.task.probabilities(logits)} if self.task.has_classes else {}
        return {"logits": self.with_offset(logits), **probabilities, STATES: states}


class OnnxNgrams(_OnnxHead):
    """As `Readout.ngram_contributions`. They need a whole text's ids, and none of its states."""

    def forward(self, ids: Tensor) -> dict[str, Tensor]:
        assert self.terms
        places = self.terms.places(ids, torch.ones_like(ids, dtype=torch.bool))
        return {"contributions": self.readout.ngram_contributions(places[0])}


class OnnxReader(_OnnxHead):
    """As `features/long_text.py` does, it mixes each part of one text into what it has read.

    All that it remembers is one fp64 vector, which starts as zeros. So the runtime knows nothing of any head. The
    logits, and the `totals` that relevance needs, are of all parts so far. The attention's `scores` are this part's.
    The weights and the split over the states hold for a text that is read as one part.
    """

    def __init__(self, head: SavedHead) -> None:
        super().__init__(head)
        width, pooled = self.readout.join.width, self.pool(*self.blank_text())
        # Its states are joined already.
        self.readout.join = Join([width])
        rows = 1 if pooled.scores is None else pooled.scores.shape[-1]
        counts = self.terms.unknown + 1 if self.terms else 1
        self.sizes = [1, rows, pooled.vector.shape[1], width, counts, max(ORDERS) - 1]

    def blank_text(self, tokens: int = 5) -> tuple[Tensor, Tensor]:
        return torch.zeros(1, tokens, self.readout.join.width), torch.ones(1, tokens, dtype=torch.bool)

    def forward(self, ids: Tensor, states: Tensor, memory: Tensor) -> dict[str, Tensor]:
        """`ids` are [1, tokens], and `states` [1, tokens, width]."""
        read, log_mass, vector, state_sum, counts, last_ids = memory.split(self.sizes)
        mask, started = torch.ones_like(ids, dtype=torch.bool), read > 0
        pooled = self.pool(states, mask)
        scores = (torch.zeros_like(states[..., :1]) if pooled.scores is None else pooled.scores)[0].double()
        log_mass = torch.cat([log_mass.where(started, _NO_MASS)[None], scores]).logsumexp(0)
        own, share = pooled.vector[0].double(), (scores.logsumexp(0) - log_mass).exp()
        vector = self.readout.head.merge(vector.where(started, own), own, share)
        read, features, places = read + mask.sum(), vector[None].float(), ids
        if terms := self.terms:
            before = len(last_ids)
            joined = torch.cat([last_ids.long()[None], ids], 1)
            places = terms.places(joined, torch.ones_like(joined, dtype=torch.bool))[:, before:]
            fits = torch.arange(ids.shape[1])[:, None] + 1 >= torch.tensor(ORDERS)
            places = places.where(fits | started, terms.unknown)
            state_sum, counts = state_sum + states[0].double().sum(0), counts + terms.dense_counts(places)[0]
            last_ids = joined[0, -before:].double()
            linear = terms.from_counts((state_sum / read)[None].float(), counts[None].float())
            features = torch.cat([features, linear], 1)
        logits, attribution = self.readout.classify(features)[0], {}
        if parts := self.readout.attribute(pooled._replace(vector=features), [states], mask, places):
            attribution["contributions"] = self.task.centred(parts.contributions[0])
            attribution["bias"] = self.with_offset(self.task.centred(parts.bias))
        contributions = attribution["contributions"][None] if attribution else None
        return {
            "logits": self.with_offset(logits),
            "next_memory": torch.cat([read, log_mass, vector, state_sum, counts, last_ids]),
            "totals": torch.cat([read, state_sum / read]).float(),
            "scores": scores[:, 0].float(),
            "centred_logits": self.with_offset(self.task.centred(logits) + 0),
            "weights": self.readout.shown_weights(pooled, mask, contributions)[0],
            **attribution,
        }
