"""An explanation laid over the words of the user's own text, ready to draw in any medium.

    strength = contribution ÷ largest |contribution|

The article's view of attention has two measures in its place:

    opacity = weight ÷ largest weight        direction = tanh(2 · contribution ÷ weight ÷ Σ|contributions|)

There the words' weights are scaled to sum to 1, so Σ|contributions| is a typical contribution per unit of weight.
"""

import re
from collections.abc import Iterator, Sequence
from math import floor, log10
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from branchfit.errors import BranchFitError
from branchfit.inference.page.colours import STEPS
from branchfit.runtime.explanation import Explanation, Passage, score_name
from branchfit.runtime.relevance import named_labels, unknown_label

# A text with this many words and sentences is too long to take in at a glance, and leads with a few of the latter.
LONG_TEXT_WORDS = 60
LONG_TEXT_SENTENCES = 4
DECIDING_SENTENCES = 3
LABELS_WITH_RULES = 2
"""The likeliest labels have their thresholds stated, even if they are not given."""
QUOTED_CHARACTERS = 240
"""The most of a sentence or a word that a list repeats: a stack trace or an address may have no end."""
LOGIT_DECIMALS = 2
SIGNIFICANT_DIGITS = 3
"""Of the largest contribution to a regression's value, whose unit may be millions or millionths."""

# Controls, and the marks that reorder whatever follows them.
_OBEYED = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")
_TINY = 1e-30


class Fragment(NamedTuple):
    """A word, or the gap between two."""

    text: str
    word: Passage | None = None


class Shade(NamedTuple):
    """How a word is drawn. Where the head cannot be split, it has only a weight and an opacity."""

    weight: float
    opacity: int
    contribution: float | None = None
    strength: int | None = None
    direction: int | None = None


class Quote(NamedTuple):
    """A word or a sentence in a list."""

    text: str
    amount: str
    """Its contribution or, where there are none, its weight."""
    raises: bool | None


class View(NamedTuple):
    """One label's contributions, or one row of weights."""

    name: str
    subject: str
    """What the contributions raise or lower."""
    sum: str
    shades: list[Shade]
    """One for each word."""
    words: list[Quote]
    """The strongest first, each spelling once."""
    sentences: list[Quote]
    """Those that decided, if the text is long."""


class Overlay:
    def __init__(self, explanation: Explanation) -> None:
        self.explanation = explanation
        self.fields = {
            name: list(_fragments(text, [word for word in explanation.words if word.field == name]))
            for name, text in explanation.text.items()
        }
        self._probabilities: dict[str, float] = explanation.prediction.get("probabilities", {})
        self.decimals = LOGIT_DECIMALS if self._probabilities else self._decimals_of_a_value()

    def _decimals_of_a_value(self) -> int:
        sizes = [abs(share) for word in self.explanation.words for share in (word.contributions or {}).values()]
        size = max(sizes, default=0) or abs(self.explanation.prediction["value"])
        return max(0, SIGNIFICANT_DIGITS - 1 - floor(log10(size))) if size else 0

    @property
    def chosen(self) -> list[str]:
        """The predicted labels, the likeliest first."""
        prediction = self.explanation.prediction
        labels = [prediction["label"]] if "label" in prediction else prediction.get("labels", ())
        return sorted(labels, key=lambda label: -self._probabilities[label])

    @property
    def decision(self) -> str:
        if "value" in self.explanation.prediction:
            return f"{self.explanation.prediction['value']:z.{self.decimals}f}"
        return ", ".join(map(self._with_probability, self.chosen)) or "no label"

    @property
    def rule(self) -> str:
        """What the decision follows from beside the probabilities, in words."""
        alone = [label for label in self._of_interest if label in self.explanation.alone]
        sentences = [self._threshold_rule, *(f"“{label}” is never given with another label." for label in alone)]
        return " ".join(filter(None, sentences))

    @property
    def _of_interest(self) -> list[str]:
        """The predicted labels, and the likeliest, of which a reader may ask why they were not."""
        likeliest = sorted(self._probabilities, key=lambda label: -self._probabilities[label])
        return list(dict.fromkeys([*self.chosen, *likeliest[:LABELS_WITH_RULES]]))

    @property
    def _threshold_rule(self) -> str:
        thresholds = self.explanation.thresholds
        listed = [f"{thresholds[label]:.1%} for “{label}”" for label in self._of_interest if label in thresholds]
        if listed:
            return f"A label is given when its probability reaches its own threshold: {', '.join(listed)}."
        if self.explanation.threshold is None:
            return ""
        label = "A label" if self.explanation.positive_label is None else f"“{self.explanation.positive_label}”"
        return f"{label} is given when its probability is at least {self.explanation.threshold:.1%}."

    @property
    def note(self) -> str:
        """What the numbers show."""
        explanation = self.explanation
        note = explanation.note
        if explanation.exact:
            total = score_name(explanation.prediction)
            note = f"The starting point is what no word explains. It and the words add up to the {total} exactly."
        if explanation.unread_tokens:
            read = len(explanation.tokens)
            note += f" The model read {read:,} of this text's {read + explanation.unread_tokens:,} tokens."
        return note

    def _with_probability(self, label: str) -> str:
        return f"{label} ({self._probabilities[label]:.1%})"

    def labels(self, first: str | None = None) -> list[str]:
        """Those that were explained: `first`, the predicted ones, which a threshold may favour, and then by logit."""
        logits = self.explanation.logits
        explained = self.explanation.bias or logits
        if problem := unknown_label(named_labels(first), list(logits)):
            raise BranchFitError(problem)
        if first is not None and first not in explained:
            raise BranchFitError(f"this explanation leaves out {first!r}: use explain(text, label={first!r})")
        chosen = set(self.chosen)
        return sorted(explained, key=lambda label: (label != first, label not in chosen, -logits[label]))

    def views(self, labels: Sequence[str]) -> list[View]:
        if self.explanation.exact:
            return [self._view_of_label(label) for label in labels]
        rows = len(self.explanation.tokens[0].rows or ())
        return [self._view_of_weights(row) for row in (None, *range(rows))]

    def _view_of_label(self, label: str) -> View:
        explanation = self.explanation
        shares = _contributions(explanation.words, label)
        weights = _weights(explanation.words)
        typical = weights / (weights.sum() + _TINY) * np.abs(shares).sum()
        directions = np.rint(STEPS * np.tanh(2 * shares / (typical + _TINY))).astype(int).tolist()
        measures = zip(weights.tolist(), _steps(weights), shares.tolist(), _steps(shares), directions, strict=True)

        parts = {
            "starting point": (explanation.starting_point or {})[label],
            "words": shares.sum(),
            score_name(explanation.prediction): explanation.logits[label],
        }
        raised = label in self.chosen if self._probabilities else shares.sum() > 0
        return View(
            name=label,
            subject=self._with_probability(label) if self._probabilities else "the value",
            sum=", ".join(f"{name} {signed(amount, self.decimals)}" for name, amount in parts.items()),
            shades=[Shade(*word_measures) for word_measures in measures],
            words=self._strongest_words(shares),
            sentences=self._deciding_sentences(_contributions(explanation.sentences, label), raised),
        )

    def _view_of_weights(self, row: int | None) -> View:
        weights = _weights(self.explanation.words, row)
        return View(
            name="mean of the rows" if row is None else f"row {row + 1}",
            subject="",
            sum="",
            shades=list(map(Shade, weights.tolist(), _steps(weights))),
            words=self._strongest_words(weights),
            sentences=self._deciding_sentences(_weights(self.explanation.sentences, row), raised=True),
        )

    def _strongest_words(self, amounts: NDArray[np.float64]) -> list[Quote]:
        """A repeated word stands for its strongest use. Sums would put a long text's "the" first."""
        quotes: dict[str, Quote] = {}
        for at in _largest_first(amounts):
            word = self.explanation.words[at]
            quotes.setdefault(word.text.casefold(), self._quote(word, amounts[at]))
        return list(quotes.values())

    def _deciding_sentences(self, amounts: NDArray[np.float64], raised: bool) -> list[Quote]:
        """The strongest few, with those on the side that won before the others."""
        if len(self.explanation.words) < LONG_TEXT_WORDS or len(amounts) < LONG_TEXT_SENTENCES:
            return []
        strongest = _largest_first(amounts)[:DECIDING_SENTENCES]
        strongest.sort(key=lambda at: (amounts[at] > 0) != raised)
        return [self._quote(self.explanation.sentences[at], amounts[at]) for at in strongest]

    def _quote(self, passage: Passage, amount: float) -> Quote:
        text = " ".join(passage.text.split())
        if len(text) > QUOTED_CHARACTERS:
            text = text[:QUOTED_CHARACTERS] + "…"
        if self.explanation.exact:
            return Quote(inert(text), signed(amount, self.decimals), bool(amount > 0))
        return Quote(inert(text), f"{amount:.1%}", None)


def signed(amount: float, decimals: int) -> str:
    return f"{amount:+z.{decimals}f}"


def inert(text: str) -> str:
    """Escape what a terminal or a browser would obey. Line breaks, spaces and joiners stay."""
    return _OBEYED.sub(lambda found: ascii(found[0])[1:-1], text.replace("\r", " "))


def _contributions(passages: Sequence[Passage], label: str) -> NDArray[np.float64]:
    return np.array([(passage.contributions or {})[label] for passage in passages], float)


def _weights(passages: Sequence[Passage], row: int | None = None) -> NDArray[np.float64]:
    return np.array([passage.weight if row is None else (passage.rows or [])[row] for passage in passages], float)


def _largest_first(amounts: NDArray[np.float64]) -> list[int]:
    return [int(at) for at in np.argsort(-np.abs(amounts), kind="stable")]


def _steps(amounts: NDArray[np.float64]) -> list[int]:
    """Relative to the largest in size."""
    return [round(share) for share in (STEPS * amounts / np.abs(amounts).max(initial=_TINY)).tolist()]


def _fragments(text: str, words: Sequence[Passage]) -> Iterator[Fragment]:
    """Every character once, and every word once."""
    done = 0
    for word in words:
        if word.start > done:
            yield Fragment(text[done : word.start])
        yield Fragment(word.text, word)
        done = word.end
    if done < len(text):
        yield Fragment(text[done:])
