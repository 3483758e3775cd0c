"""What BranchFiT and the runtime both do around relevance, which costs a transformer a backward pass for each label."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .explanation import Token, tokens_of

LIKELIEST = 3
"""How many labels are explained without being asked for."""
_LEAST_SIZE = 1e-12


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


def tokens_and_bias(
    text: dict[str, str],
    spans: Sequence[tuple[int, int | None, int | None]],
    logits: dict[str, float],
    contributions: NDArray[Any],
    attention: NDArray[Any] | None,
) -> tuple[list[Token], dict[str, float]]:
    """`contributions` [tokens, labels] are to these `logits`. Without `attention`, their sizes are the weights.

    The bias is all that the text's own tokens do not explain: the head's constant, the markers' relevance, and whatever
    rounding in a lower precision did to the logit.
    """
    is_text = np.array([start is not None for _, start, _ in spans])
    contributions = np.where(is_text[:, None], contributions.astype(np.float64), 0)
    weights = np.linalg.norm(contributions, axis=1).clip(_LEAST_SIZE) if attention is None else attention
    tokens = tokens_of(text, spans, weights[:, None] / weights.sum(), list(logits), contributions)
    explained = contributions.sum(0).tolist()
    return tokens, {label: logit - total for (label, logit), total in zip(logits.items(), explained, strict=True)}
