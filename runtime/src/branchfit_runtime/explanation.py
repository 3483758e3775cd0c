"""Why a text got its scores, by token, word and sentence. BranchFiT's own explanation adds the pages to this one."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, fields
from functools import cached_property
from typing import Any

from numpy.typing import NDArray

from .words import Stretch, find_sentences, find_words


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
class Passage:
    """A word or a sentence. Its numbers are the sums of its tokens'."""

    field: str
    start: int
    end: int
    text: str
    weight: float
    rows: list[float] | None
    contributions: dict[str, float] | None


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
    """For the labels that were explained."""
    tokens: list[Token] = field(repr=False)
    notice: str | None = None
    """Why the prediction should not be trusted, if the encoder cannot read the text."""
    threshold: float | None = field(default=None, repr=False)
    """The probability at which a label is given, if the task has one."""
    positive_label: str | None = field(default=None, repr=False)
    """Of two classes, the one that the threshold is for."""
    thresholds: dict[str, float] = field(default_factory=dict, repr=False)
    """Under `multi_label`, those of the labels that have their own."""
    alone: list[str] = field(default_factory=list, repr=False)
    """Under `multi_label`, the labels that are never given with another."""
    unread_tokens: int = field(default=0, repr=False)
    """How many of a long text's the model passed over. They are not among `tokens`, and added nothing."""

    @cached_property
    def words(self) -> list[Passage]:
        """Whole words, with no markers, in order. Punctuation and emoji are words of their own."""
        return self._grouped(self.tokens, find_words)

    @cached_property
    def sentences(self) -> list[Passage]:
        """In order."""
        return self._grouped(self.words, find_sentences)

    @cached_property
    def starting_point(self) -> dict[str, float] | None:
        """What no word explains, by label. With the words' contributions it adds up to the logit."""
        if self.bias is None:
            return None
        by_word = [word.contributions for word in self.words if word.contributions]
        return {label: self.logits[label] - sum(shares[label] for shares in by_word) for label in self.bias}

    def to_dict(self) -> dict[str, Any]:
        """What `branchfit explain --json` prints."""
        members = {member.name: getattr(self, member.name) for member in fields(self)}
        members["starting_point"] = self.starting_point
        for name in ("tokens", "words", "sentences"):
            members[name] = [dict(vars(part)) for part in getattr(self, name)]
        return members

    def _grouped(
        self, parts: Sequence[Token | Passage], find: Callable[[str, list[tuple[int, int]]], list[Stretch]]
    ) -> list[Passage]:
        passages = []
        for name, text in self.text.items():
            placed = [part for part in parts if part.field == name and part.start is not None]
            for stretch in find(text, [(part.start or 0, part.end or 0) for part in placed]):
                passages.append(_summed(text, stretch, [placed[index] for index in stretch.members]))
        return passages


def _summed(text: str, stretch: Stretch, parts: Sequence[Token | Passage]) -> Passage:
    rows = [part.rows for part in parts if part.rows]
    shares = [part.contributions for part in parts if part.contributions]
    return Passage(
        field=parts[0].field,
        start=stretch.start,
        end=stretch.end,
        text=text[stretch.start : stretch.end],
        weight=sum(part.weight for part in parts),
        rows=[sum(row) for row in zip(*rows, strict=True)] if rows else None,
        contributions={label: sum(share[label] for share in shares) for label in shares[0]} if shares else None,
    )


def score_name(prediction: dict[str, Any]) -> str:
    """What readers call the number that contributions add up to."""
    return "value" if "value" in prediction else "logit"


def tokens_of(
    text: dict[str, str],
    spans: Sequence[tuple[int, int | None, int | None]],
    weights: NDArray[Any],
    labels: Sequence[str],
    contributions: NDArray[Any] | None,
) -> list[Token]:
    """From the tokenizer's spans, `weights` [tokens, rows] and `contributions` [tokens, labels]."""
    names = list(text)
    mean_weights = weights.mean(1).tolist()
    return [
        Token(
            field=names[index],
            start=start,
            end=end,
            text="" if start is None else text[names[index]][start:end],
            weight=mean_weights[at],
            rows=weights[at].tolist() if weights.shape[1] > 1 else None,
            contributions=None if contributions is None else dict(zip(labels, contributions[at].tolist(), strict=True)),
        )
        for at, (index, start, end) in enumerate(spans)
    ]
