"""Why a text got its scores: each token's weight and, where the head allows, its exact share of each logit."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

import branchfit_runtime
from branchfit.errors import BranchFitError
from branchfit.features.states import StateBatch, States
from branchfit.store.head import SavedHead
from branchfit.text.tokenizer import Document, Span
from branchfit_runtime.explanation import Passage, Token, tokens_of

__all__ = ["Explanation", "Passage", "Token", "explain_states", "refuse_if_too_long", "score_name"]

MAX_CONTRIBUTIONS = 2_000_000
"""Tokens times labels, for one text."""


class Explanation(branchfit_runtime.Explanation):
    """Where `exact`, a label's logit is its bias plus the tokens' contributions to it."""

    def to_html(self, label: str | None = None) -> str:
        """A page that needs no other file. It opens on `label`, or on the predicted one."""
        from branchfit.inference.page.widget import page

        return page(self, label)

    def _repr_html_(self) -> str:
        from branchfit.inference.page.widget import standalone

        return str(standalone(self))


def score_name(prediction: dict[str, Any]) -> str:
    """What readers call the number that contributions add up to."""
    return "value" if "value" in prediction else "logit"


def refuse_if_too_long(tokens: int, head: SavedHead) -> None:
    if tokens > (most := MAX_CONTRIBUTIONS // len(head.description.task.labels)):
        raise BranchFitError(f"a text of {tokens:,} tokens is over this head's limit of {most:,} to explain: split it")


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
    pooled, mask = batch.pool(head.readout), batch.mask
    task, fields = head.description.task, head.description.text
    logits = head.readout.classify(pooled.vector).cpu()
    attribution = batch.attribute(head.readout, pooled)
    contributions = task.centred(attribution.contributions) if attribution else None
    weights = head.readout.shown_weights(pooled, mask, contributions).cpu()

    def by_label(centred: Tensor, offset: float = 0) -> list[dict[str, float]]:
        return [dict(zip(task.labels, row, strict=True)) for row in (centred.cpu().double() + offset).tolist()]

    threshold = getattr(task, "threshold", None)
    explanations = []
    for row, (document, places, prediction) in enumerate(zip(documents, spans, task.predictions(logits), strict=True)):
        text = dict(zip(fields, document, strict=True))
        shares = None if contributions is None else contributions[row].numpy(force=True)
        tokens = tokens_of(text, places, weights[row].numpy(), task.labels, shares)
        explanations.append(
            Explanation(
                text=text,
                prediction=prediction,
                exact=attribution is not None,
                note=head.readout.head.explains.replace("logit", score_name(prediction)),
                logits=by_label(task.centred(logits[row, None]), task.offset)[0],
                bias=by_label(task.centred(attribution.bias[None]), task.offset)[0] if attribution else None,
                tokens=tokens,
                threshold=threshold if isinstance(threshold, float) else None,
                positive_label=getattr(task, "positive_label", None),
            )
        )
    return explanations
