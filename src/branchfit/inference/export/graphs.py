"""The file's graphs as modules to trace: the whole classifier, its head reading a text part by part, its n-grams."""

import torch
from torch import Tensor, nn

from branchfit.inference.export.encoders import OnnxEncoder
from branchfit.inference.export.terms import OnnxTerms
from branchfit.nn.heads.base import Pooled, mean_state
from branchfit.nn.terms import ORDERS
from branchfit.store.head import SavedHead

STATES = "states"
"""The value in the classifier's graph that the head's graph takes."""
_NO_MASS = -1e30


class _OnnxHead(nn.Module):
    def __init__(self, head: SavedHead) -> None:
        super().__init__()
        self.readout, self.task = head.readout, head.description.task
        self.terms = OnnxTerms(head.readout.terms) if head.readout.terms else None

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
            vector = torch.cat([vector, terms(mean_state(states, mask), terms.counts(terms.places(ids, mask)))], 1)
        logits = self.readout.classify(vector)
        probabilities = {"probabilities": self.task.probabilities(logits)} if self.task.has_classes else {}
        return {"logits": self.with_offset(logits), **probabilities, STATES: states}


class OnnxNgrams(_OnnxHead):
    """As `Readout.ngram_contributions`. They need a whole text's ids, and none of its states."""

    def forward(self, ids: Tensor) -> dict[str, Tensor]:
        assert self.terms
        by_token = self.terms.ngram_contributions(self.terms.places(ids, torch.ones_like(ids, dtype=torch.bool)))
        return {"contributions": by_token * self.readout.calibration[: self.readout.outputs]}


class OnnxReader(_OnnxHead):
    """As `features/long_text.py` does, it mixes each part of one text into what it has read.

    All that it remembers is one fp64 vector, which starts as zeros. So the runtime knows nothing of any head. The
    logits, and the `totals` that relevance needs, are of all parts so far. The weights and the split over the states
    hold for a text that is read as one part.
    """

    def __init__(self, head: SavedHead) -> None:
        super().__init__(head)
        width, pooled = self.readout.join.width, self.pool(*self.blank_text())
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
        read, features, places = read + mask.sum(), vector[None].float(), None
        if terms := self.terms:
            before = len(last_ids)
            joined = torch.cat([last_ids.long()[None], ids], 1)
            places = terms.places(joined, torch.ones_like(joined, dtype=torch.bool))[:, before:]
            fits = torch.arange(ids.shape[1])[:, None] + 1 >= torch.tensor(ORDERS)
            places = places.where(fits | started, terms.unknown)
            state_sum, counts = state_sum + states[0].double().sum(0), counts + terms.counts(places)[0]
            last_ids = joined[0, -before:].double()
            features = torch.cat([features, terms((state_sum / read)[None].float(), counts[None].float())], 1)
        logits, attribution = self.readout.classify(features)[0], self._attribution(pooled, states, mask, places)
        contributions = attribution["contributions"][None] if attribution else None
        return {
            "logits": self.with_offset(logits),
            "next_memory": torch.cat([read, log_mass, vector, state_sum, counts, last_ids]),
            "totals": torch.cat([read, log_mass, state_sum / read]).float(),
            "centred_logits": self.with_offset(self.task.centred(logits) + 0),
            "weights": self.readout.shown_weights(pooled, mask, contributions)[0],
            **attribution,
        }

    def _attribution(self, pooled: Pooled, states: Tensor, mask: Tensor, places: Tensor | None) -> dict[str, Tensor]:
        if (parts := self.readout.head.attribute(pooled, mask)) is None:
            return {}
        contributions, bias = parts.contributions[0], parts.bias
        if self.terms and (own := self.readout.terms) and places is not None:
            contributions = contributions * own.attention_weight + self.terms.contributions(states, mask, places)
            bias = bias * own.attention_weight + own.bias
        scales, shifts = self.readout.calibration.view(2, -1)
        return {
            "contributions": self.task.centred(contributions * scales),
            "bias": self.with_offset(self.task.centred(bias * scales + shifts)),
        }
