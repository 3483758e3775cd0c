"""Why a text got its scores: each token's weight and, where the head allows, its exact share of each logit."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from branchfit.errors import BranchFitError
from branchfit.features.states import StateBatch, States
from branchfit.store.head import SavedHead
from branchfit.text.tokenizer import Document, Span

MAX_CONTRIBUTIONS = 2_000_000
"""Tokens times labels, for one text."""


@dataclass(frozen=True)
class Token:
    field: str
    """The name of the text column."""
    start: int | None
    end: int | None
    """Character offsets into that field. None for a marker that is not in the text."""
    text: str
    weight: float
    """A text's weights sum to 1."""
    rows: list[float] | None
    """The weight in each row of attention, where there are several. `weight` is their mean."""
    contributions: dict[str, float] | None
    """By label. None if the head cannot be split exactly."""


@dataclass(frozen=True)
class Explanation:
    """Where `exact`, a label's logit is its bias plus the tokens' contributions to it."""

    text: dict[str, str] = field(repr=False)
    """By field."""
    prediction: dict[str, Any]
    exact: bool
    note: str = field(repr=False)
    """What the numbers show, in a sentence for readers."""
    logits: dict[str, float]
    bias: dict[str, float] | None
    tokens: list[Token] = field(repr=False)

    def to_dict(self) -> dict[str, Any]:
        """What `branchfit explain --json` prints."""
        return vars(self) | {"tokens": [dict(vars(token)) for token in self.tokens]}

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

    explanations = []
    for row, (document, places, prediction) in enumerate(zip(documents, spans, task.predictions(logits), strict=True)):
        own, nothing = weights[row, : len(places)], [None] * len(places)
        tokens = [
            Token(fields[index], start, end, "" if start is None else document[index][start:end], weight, rows, shares)
            for (index, start, end), weight, rows, shares in zip(
                places,
                own.mean(1).tolist(),
                own.tolist() if own.shape[1] > 1 else nothing,
                nothing if contributions is None else by_label(contributions[row, : len(places)]),
                strict=True,
            )
        ]
        explanations.append(
            Explanation(
                text=dict(zip(fields, document, strict=True)),
                prediction=prediction,
                exact=attribution is not None,
                note=head.readout.head.explains.replace("logit", score_name(prediction)),
                logits=by_label(task.centred(logits[row, None]), task.offset)[0],
                bias=by_label(task.centred(attribution.bias[None]), task.offset)[0] if attribution else None,
                tokens=tokens,
            )
        )
    return explanations
