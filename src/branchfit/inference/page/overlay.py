"""An explanation laid over the user's own text, ready to draw in any medium.

    opacity = weight ÷ largest weight        direction = tanh(2 · contribution ÷ weight ÷ Σ|contributions|)

Weights sum to 1, so Σ|contributions| is the size of a typical token's contribution per unit of weight.
"""

import re
import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import NamedTuple

import numpy as np

from branchfit.errors import BranchFitError
from branchfit.inference.explanation import Explanation, Token, score_name
from branchfit.inference.page.colours import STEPS

# Controls, and the marks that reorder whatever follows them.
_OBEYED = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")
_JOINER = "\u200d"
MARKER = "▸"
# A longer run of letters is a phrase, in a script without spaces.
_LONGEST_WORD = 24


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
    subject: str
    """What the contributions raise or lower."""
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
        self._words = [word for fragments in self.fields.values() for word in _words(fragments)]

    @property
    def decision(self) -> str:
        prediction = self.explanation.prediction
        if "value" in prediction:
            return value_text(prediction["value"])
        return ", ".join(map(self._with_probability, self._chosen)) or "no label"

    def _with_probability(self, label: str) -> str:
        return f"{label} ({self.explanation.prediction['probabilities'][label]:.1%})"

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
            View(name, "", "", [Shade(weight, None, opacity, None) for weight, opacity in _with_opacity(row)])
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
        prediction = self.explanation.prediction
        subject = self._with_probability(label) if "probabilities" in prediction else "the value"
        total = f"tokens {shares.sum():+.3f}, bias {bias:+.3f}, {score_name(prediction)} {logit:+.3f}"
        return View(label, subject, total, shades)

    def strongest(self, view: View, count: int) -> list[tuple[str, float]]:
        """Words, each with the sum of its tokens' contributions or, where there are none, of their weights."""
        amounts = [shade.weight if shade.contribution is None else shade.contribution for shade in view.shades]
        sums = np.add.reduceat(amounts, np.cumsum([0, *map(len, self._words[:-1])]))
        return [
            ("".join(part.text for part in self._words[at]) or MARKER, float(sums[at]))
            for at in np.argsort(-np.abs(sums), kind="stable")[:count]
        ]


def value_text(value: float) -> str:
    """Six digits, or more if the whole part needs them: dates and prices differ in their last ones."""
    return f"{value:.6g}" if abs(value) < 1e4 else f"{value:.2f}".removesuffix(".00")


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


def _words(fragments: Sequence[Fragment]) -> Iterator[list[Fragment]]:
    """Those with tokens, each once, with the subwords of a word together."""
    for spelled, run in groupby(fragments, lambda part: bool(part.tokens) and _is_subword(part.text)):
        parts = [part for part in run if part.tokens]
        if spelled and sum(len(part.text) for part in parts) <= _LONGEST_WORD:
            yield parts
        else:
            yield from ([part] for part in parts)


def _is_subword(text: str) -> bool:
    """Wide characters are those of Chinese and Japanese, where only the tokenizer marks words."""
    return bool(text) and all(
        unicodedata.category(character)[0] in "LMN" and unicodedata.east_asian_width(character) != "W"
        for character in text
    )


def _clusters(text: str, tokens: Sequence[Token]) -> list[tuple[int, int, list[Token]]]:
    """Tokens that share a character, such as its bytes or its accent, are drawn as one."""
    clusters: list[tuple[int, int, list[Token]]] = []
    waiting: list[Token] = []
    for token in tokens:
        # An encoder's prefix is several markers, whose shares would make the first word look the strongest.
        if token.start is None and not waiting and not (clusters and clusters[-1][1]):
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
