"""What BranchFiT and the runtime both do around relevance, which costs a transformer a backward pass for each label."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .explanation import Token, tokens_of

LIKELIEST = 3
"""How many labels are explained without being asked for."""
_LEAST_SIZE = 1e-12
# Of all relevance. Both sides have this much more, spread evenly, so that neither is scaled up from nothing.
_FLOOR = 0.02


class Plan(NamedTuple):
    """The backward passes that explain some labels."""

    labels: list[str]
    targets: NDArray[Any]
    """[passes, outputs]: how each pass weighs the logits into one number."""
    mixing: NDArray[Any]
    """[passes, labels]: how the passes' results make up the labels' contributions."""


def named_labels(label: str | Sequence[str] | None) -> list[str]:
    """As a caller may give them: none, one or several."""
    return [label] if isinstance(label, str) else list(label or ())


def unknown_label(asked: Sequence[str], labels: Sequence[str]) -> str | None:
    """The message for the first one that the model lacks."""
    for label in asked:
        if label not in labels:
            return f"the model has no label {label!r}: choose from {', '.join(map(repr, labels[:20]))}"
    return None


def labels_to_explain(
    logits: dict[str, float], prediction: dict[str, Any], asked: Sequence[str], likeliest: int = LIKELIEST
) -> list[str]:
    """Those asked for, the predicted and the likeliest, in the model's order. `likeliest=0` adds none to a request."""
    chosen = set(asked)
    if likeliest or not asked:
        chosen.update(sorted(logits, key=logits.__getitem__, reverse=True)[: max(likeliest, 1)])
        chosen.update(prediction.get("labels", [prediction.get("label")]))
    return [label for label in logits if label in chosen]


def plan_passes(labels: list[str], targets: NDArray[Any]) -> Plan:
    """`targets` has a row for each label. A softmax's centred logits add up to zero, so the last needs no pass."""
    mixing = np.eye(len(labels), dtype=targets.dtype)
    if len(labels) > 1 and np.allclose(targets.sum(0), 0, atol=1e-6):
        mixing[:, -1] = -1
        return Plan(labels, targets[:-1], mixing[:-1])
    return Plan(labels, targets, mixing)


def scaled_to(sums: NDArray[Any], relevance: NDArray[Any]) -> NDArray[Any]:
    """`relevance` [tokens, labels], in the same order of tokens, so that it adds up to `sums` [labels].

    What raises a label is multiplied by s, and what lowers it is divided by s, where s·raising - lowering/s = sum.
    """
    floor = _FLOOR * np.abs(relevance).mean(0) + _LEAST_SIZE
    raising = relevance.clip(min=0) + floor
    lowering = (-relevance).clip(min=0) + floor
    # The two sides' new totals have `sums` as their difference, and this as their sum.
    both = np.sqrt(sums**2 + 4 * raising.sum(0) * lowering.sum(0))
    scaled: NDArray[Any] = (raising / raising.sum(0) * (both + sums) - lowering / lowering.sum(0) * (both - sums)) / 2
    return scaled


def tokens_and_bias(
    text: dict[str, str],
    spans: Sequence[tuple[int, int | None, int | None]],
    logits: dict[str, float],
    empty_logits: dict[str, float],
    relevance: NDArray[Any],
    attention: NDArray[Any] | None,
) -> tuple[list[Token], dict[str, float]]:
    """`relevance` [tokens, labels] is to these `logits`. Without `attention`, the contributions' sizes are the weights.

    The bias is the logit of the empty text. The text's own tokens share the rest, and the markers get nothing.
    """
    is_text = np.array([start is not None for _, start, _ in spans])
    contributions = np.zeros(relevance.shape)
    if is_text.any():
        effects = np.array([logit - empty_logits[label] for label, logit in logits.items()])
        contributions[is_text] = scaled_to(effects, relevance[is_text].astype(np.float64))
    weights = np.linalg.norm(contributions, axis=1).clip(_LEAST_SIZE) if attention is None else attention
    tokens = tokens_of(text, spans, weights[:, None] / weights.sum(), list(logits), contributions)
    explained = contributions.sum(0).tolist()
    return tokens, {label: logit - total for (label, logit), total in zip(logits.items(), explained, strict=True)}
