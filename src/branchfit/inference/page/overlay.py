"""An explanation laid over the user's own text, ready to draw in any medium.

    opacity = weight ÷ largest weight        direction = tanh(2 · contribution ÷ weight ÷ Σ|contributions|)

Weights sum to 1, so Σ|contributions| is the size of a typical token's contribution per unit of weight.
"""

import re
import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from branchfit.errors import BranchFitError
from branchfit.inference.explanation import Explanation, Token
from branchfit.inference.page.colours import STEPS

# Controls, and the marks that reorder whatever follows them.
_OBEYED = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")
_JOINER = "\u200d"


@dataclass
class Fragment:
    """A stretch of text, with its tokens. A marker has no text, and a gap between tokens has no tokens."""

    text: str
    tokens: list[Token] = field(default_factory=list)


class Shade(NamedTuple):
    weight: float
    contribution: float | None
    opacity: int
    direction: int | None


class View(NamedTuple):
    """One label's contributions, or one row of weights."""

    name: str
    sum: str
    shades: list[Shade]
    """One for each fragment that has tokens."""


class Overlay:
    def __init__(self, explanation: Explanation) -> None:
        self.explanation = explanation
        self.fields = {
            name: list(_fragments(text, [token for token in explanation.tokens if token.field == name]))
            for name, text in explanation.text.items()
        }
        self.shaded = [fragment for fragments in self.fields.values() for fragment in fragments if fragment.tokens]
        self._weights = np.array([sum(token.weight for token in fragment.tokens) for fragment in self.shaded])

    @property
    def decision(self) -> str:
        prediction = self.explanation.prediction
        if "value" in prediction:
            return f"{prediction['value']:.6g}"
        return ", ".join(f"{label} ({prediction['probabilities'][label]:.1%})" for label in self._chosen) or "no label"

    @property
    def _chosen(self) -> list[str]:
        prediction = self.explanation.prediction
        return [prediction["label"]] if "label" in prediction else list(prediction.get("labels", ()))

    def labels(self, first: str | None = None) -> list[str]:
        """`first`, then the predicted ones, which a threshold may set above a higher logit, then the rest."""
        logits, chosen = self.explanation.logits, set(self._chosen)
        if first is not None and first not in logits:
            known = ", ".join(map(repr, list(logits)[:20]))
            raise BranchFitError(f"the model has no label {first!r}: choose from {known}")
        return sorted(logits, key=lambda label: (label != first, label not in chosen, -logits[label]))

    def views(self, labels: Sequence[str]) -> list[View]:
        if self.explanation.exact:
            return [self._contributions(label) for label in labels]
        weights = {"mean of the rows": self._weights}
        if self.explanation.tokens[0].rows:
            rows = np.array([np.sum([token.rows or [] for token in fragment.tokens], 0) for fragment in self.shaded])
            weights |= {f"row {number}": row for number, row in enumerate(rows.T, 1)}
        return [
            View(name, "", [Shade(weight, None, opacity, None) for weight, opacity in _with_opacity(row)])
            for name, row in weights.items()
        ]

    def _contributions(self, label: str) -> View:
        shares = np.array(
            [sum((token.contributions or {})[label] for token in fragment.tokens) for fragment in self.shaded]
        )
        directions = np.rint(STEPS * np.tanh(2 * shares / (self._weights * np.abs(shares).sum() + 1e-30))).astype(int)
        shades = [
            Shade(weight, share, opacity, direction)
            for (weight, opacity), share, direction in zip(
                _with_opacity(self._weights), shares.tolist(), directions.tolist(), strict=True
            )
        ]
        bias, logit = (self.explanation.bias or {})[label], self.explanation.logits[label]
        return View(label, f"tokens {shares.sum():+.3f}, bias {bias:+.3f}, logit {logit:+.3f}", shades)


def inert(text: str) -> str:
    """Escape what a terminal or a browser would obey. Line breaks, spaces and joiners stay."""
    return _OBEYED.sub(lambda found: ascii(found[0])[1:-1], text.replace("\r", " "))


def _with_opacity(weights: np.ndarray) -> Iterator[tuple[float, int]]:
    return zip(weights.tolist(), np.rint(STEPS * weights / weights.max()).astype(int).tolist(), strict=True)


def _fragments(text: str, tokens: Sequence[Token]) -> Iterator[Fragment]:
    """Every character once, and every token once."""
    done = 0
    for start, end, members in _clusters(text, tokens):
        if word := text[start:end].lstrip():
            start = end - len(word)
        if start > done:
            yield Fragment(text[done:start])
        yield Fragment(text[start:end], members)
        done = end
    if done < len(text):
        yield Fragment(text[done:])


def _clusters(text: str, tokens: Sequence[Token]) -> list[tuple[int, int, list[Token]]]:
    """Tokens that share a character, such as its bytes or its accent, are drawn as one."""
    clusters: list[tuple[int, int, list[Token]]] = []
    waiting: list[Token] = []
    for token in tokens:
        if token.start is None and not clusters:
            clusters.append((0, 0, [token]))
            continue
        waiting.append(token)
        if token.start is None or token.end is None or token.start == token.end:
            continue
        start, end, members = clusters[-1] if clusters else (0, 0, [])
        if end and (token.start < end or (token.start == end and _continues(text, end))):
            members += waiting
            clusters[-1] = (start, max(end, token.end), members)
        else:
            clusters.append((token.start, token.end, waiting))
        waiting = []
    if waiting:
        end = clusters[-1][1] if clusters else 0
        clusters.append((end, end, waiting))
    return clusters


def _continues(text: str, at: int) -> bool:
    skin_tone = "\U0001f3fb" <= text[at] <= "\U0001f3ff"
    return skin_tone or _JOINER in text[at - 1 : at + 1] or unicodedata.category(text[at]).startswith("M")
