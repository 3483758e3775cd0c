"""Why a text got its scores, with the members of BranchFiT's own explanation."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from branchfit_runtime.graphs import Floats
from branchfit_runtime.tasks import Task
from branchfit_runtime.tokenizer import Span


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


def explanation(
    text: dict[str, str], spans: Sequence[Span], outputs: dict[str, Floats], task: Task, note: str
) -> Explanation:
    """`outputs` are those of the head's graph."""

    def by_label(values: Floats) -> dict[str, float]:
        return dict(zip(task.labels, values.tolist(), strict=True))

    fields, exact = list(text), "contributions" in outputs
    tokens = [
        Token(
            field=fields[index],
            start=start,
            end=end,
            text="" if start is None else text[fields[index]][start:end],
            weight=float(rows.mean()),
            rows=rows.tolist() if len(rows) > 1 else None,
            contributions=by_label(outputs["contributions"][at]) if exact else None,
        )
        for at, ((index, start, end), rows) in enumerate(zip(spans, outputs["weights"], strict=True))
    ]
    bias = by_label(outputs["bias"]) if exact else None
    prediction = task.prediction(outputs["logits"])
    return Explanation(text, prediction, exact, note, by_label(outputs["centred_logits"]), bias, tokens)
