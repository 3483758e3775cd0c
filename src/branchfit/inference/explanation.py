"""Why a text got its scores, and the split of a logit over the last states, which is how an LSTM is explained."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from branchfit.features.states import StateBatch, States
from branchfit.runtime.excerpts import with_spans
from branchfit.runtime.explanation import Explanation as BaseExplanation
from branchfit.runtime.explanation import Passage, Token, score_name, tokens_of
from branchfit.store.head import SavedHead
from branchfit.tasks import rule_of
from branchfit.text.tokenizer import Document, Ids, Span

__all__ = ["Explanation", "Passage", "Token"]


class Explanation(BaseExplanation):
    """Why a text got its scores. Where `exact`, a logit is its starting point plus the words' contributions to it."""

    def to_html(self, label: str | None = None) -> str:
        """A page that needs no other file. It opens on `label`, or on the predicted one."""
        from branchfit.inference.page.widget import page

        return page(self, label)

    def _repr_html_(self) -> str:
        from branchfit.inference.page.widget import standalone

        return str(standalone(self))


class Question(NamedTuple):
    """A text to explain."""

    document: Document
    ids: Ids
    spans: Sequence[Span]
    labels: Sequence[str] = ()
    """Those asked for by name."""

    def read_by(self, head: SavedHead) -> "Question":
        ids, spans = with_spans(self.ids, self.spans, head.description.excerpts)
        return self._replace(ids=ids, spans=spans)


def unexplained(head: SavedHead, document: Document, logits: Tensor) -> Explanation:
    """All that a text's `logits` [outputs] settle. The tokens and the bias are still to come."""
    task = head.description.task
    [prediction] = task.predictions(logits[None])
    rule = rule_of(task)
    return Explanation(
        text=dict(zip(head.description.text, document, strict=True)),
        prediction=prediction,
        exact=head.readout.head.splits,
        note=head.readout.head.explains.replace("logit", score_name(prediction)),
        logits=logits_by_label(head, logits),
        bias=None,
        tokens=[],
        threshold=rule.threshold,
        positive_label=rule.positive_label,
        thresholds=rule.thresholds,
        alone=rule.alone,
    )


def logits_by_label(head: SavedHead, logits: Tensor) -> dict[str, float]:
    task = head.description.task
    return dict(zip(task.labels, (task.centred(logits).cpu().double() + task.offset).tolist(), strict=True))


@torch.no_grad()
def explain_states(
    states: States, heads: Sequence[SavedHead], documents: Sequence[Document], spans: Sequence[Sequence[Span]]
) -> list[list[Explanation]]:
    """For each head, one for each of the source's documents. `spans` come from the tokenizer."""
    found: list[dict[int, Explanation]] = [{} for _ in heads]
    for positions, batch in states.batches(range(len(documents))):
        texts, places = [documents[at] for at in positions], [spans[at] for at in positions]
        for head, own in zip(heads, found, strict=True):
            own.update(zip(positions, _explain_batch(head, batch, texts, places), strict=True))
    return [[own[at] for at in range(len(documents))] for own in found]


def _explain_batch(
    head: SavedHead, batch: StateBatch, documents: Sequence[Document], spans: Sequence[Sequence[Span]]
) -> list[Explanation]:
    task = head.description.task
    pooled = batch.pool(head.readout)
    logits = head.readout.classify(pooled.vector).cpu()
    attribution = batch.attribute(head.readout, pooled)
    contributions = task.centred(attribution.contributions) if attribution else None
    weights = head.readout.shown_weights(pooled, batch.mask, contributions).numpy(force=True)
    explanations = []
    for row, document in enumerate(documents):
        explanation = unexplained(head, document, logits[row])
        shares = None if contributions is None else contributions[row].numpy(force=True)
        tokens = tokens_of(explanation.text, spans[row], weights[row], task.labels, shares)
        bias = logits_by_label(head, attribution.bias) if attribution else None
        explanations.append(replace(explanation, tokens=tokens, bias=bias))
    return explanations
