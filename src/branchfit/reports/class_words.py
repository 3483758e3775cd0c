"""A whole model explained: the words that speak most for each class, across its training rows.

    score(word, class) = Σ contributions to the class in its rows × exclusiveness
    exclusiveness      = 1 − share of the other rows that hold the word ÷ share of the class's rows that do

Without the second factor, a little from each of many uses would put "the" first. Counting words is cheap and explaining
is not, so more rows are counted than explained, and a long text is explained by its passages that are most typical.
"""

import random
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from itertools import groupby, islice, zip_longest
from operator import itemgetter
from statistics import median
from typing import NamedTuple

from branchfit.data.labelled import Labelled
from branchfit.inference.model import Model
from branchfit.runtime.words import Stretch, find_words
from branchfit.store.head import SavedHead
from branchfit.text.tokenizer import Document, Tokenizer

LISTED_WORDS = 10
MOST_ROWS = 1000
MOST_CHARACTERS = 500_000
"""These two bound the rows whose words are counted."""
CHARACTERS_AT_AN_END = 5000
"""A field of more than twice this is read at its two ends, where templates and signatures stand."""
PASSAGES = 4
WORDS_ON_EACH_SIDE = 7


class Side(NamedTuple):
    """A class, or one half of a regression's values."""

    title: str
    label: str
    sign: int = 1


class Word(NamedTuple):
    text: str
    rows: int
    """Those of the class's counted rows that hold it."""


class ClassWords(NamedTuple):
    title: str
    rows: int
    """Those that were counted."""
    words: list[Word]
    """The strongest first."""


class _Field(NamedTuple):
    text: str
    places: list[Stretch]
    words: list[str]
    """Case-folded, one for each place."""


class _Row(NamedTuple):
    fields: list[_Field]
    sides: list[Side]


class _Counts:
    """How many rows hold each word, in each class and in all."""

    def __init__(self, rows: Sequence[_Row]) -> None:
        self.rows = Counter(side for row in rows for side in row.sides)
        self.rows_with: dict[Side, Counter[str]] = defaultdict(Counter)
        self._all_rows = len(rows)
        self._all_rows_with: Counter[str] = Counter()
        for row in rows:
            words = {word for field in row.fields for word in field.words}
            self._all_rows_with.update(words)
            for side in row.sides:
                self.rows_with[side].update(words)

    def share(self, word: str, side: Side) -> float:
        return self.rows_with[side][word] / self.rows[side]

    def exclusiveness(self, word: str, side: Side) -> float:
        """From 1, if no other row holds the word, to 0, if it is no commoner in this class."""
        share = self.share(word, side)
        other_rows = max(self._all_rows - self.rows[side], 1)
        other_share = (self._all_rows_with[word] - self.rows_with[side][word]) / other_rows
        return 1 - other_share / share if share > other_share else 0

    def typicality(self, word: str, sides: list[Side]) -> float:
        # Squared, since among few rows some common word is always a little commoner by chance.
        return max(self.share(word, side) * self.exclusiveness(word, side) ** 2 for side in sides)


def class_words(model: Model, head: SavedHead, training: Labelled, token_budget: int) -> list[ClassWords]:
    """It explains up to `token_budget` tokens, from each class's rows in turn. Empty if the head cannot be split."""
    if not head.readout.head.splits:
        return []
    rows = list(_counted_rows(model.tokenizer, training.documents, _sides_of_rows(head, training)))
    counts = _Counts(rows)
    excerpts = list(_excerpts(model.tokenizer, rows, counts, token_budget))
    if not excerpts:
        return []
    documents = [document for document, _ in excerpts]
    labels = [[side.label for side in sides] for _, sides in excerpts]
    explanations = model.explain(documents, {"": head}, labels, likeliest=0)[""]

    scores: dict[Side, dict[str, float]] = defaultdict(lambda: defaultdict(float))
    spellings: dict[str, str] = {}
    for (_, sides), explanation in zip(excerpts, explanations, strict=True):
        for word in explanation.words:
            folded = word.text.casefold()
            spellings.setdefault(folded, word.text)
            for side in sides:
                contribution = side.sign * (word.contributions or {})[side.label]
                scores[side][folded] += contribution * counts.exclusiveness(folded, side)
    listed = []
    for side, by_word in sorted(scores.items()):
        strongest = sorted(by_word, key=by_word.__getitem__, reverse=True)[:LISTED_WORDS]
        words = [Word(spellings[word], counts.rows_with[side][word]) for word in strongest if by_word[word] > 0]
        listed.append(ClassWords(side.title, counts.rows[side], words))
    return listed


def _sides_of_rows(head: SavedHead, training: Labelled) -> list[list[Side]]:
    task = head.description.task
    if task.kind == "regression":
        values = [float(str(cell)) for cell in training.cells]
        middle = median(values)
        highest = max(values)
        high = Side("higher values", task.labels[0])
        low = Side("lower values", task.labels[0], sign=-1)
        # Where half of the rows have the highest value, none is above the median.
        return [[high if value > middle or value == highest else low] for value in values]
    names = ([cell] if isinstance(cell, str) else cell for cell in training.cells)
    return [[Side(name, name) for name in row_names if name in task.labels] for row_names in names]


def _taking_turns(sides: list[list[Side]]) -> Iterator[int]:
    """Each row that has a class, once: one from each class in turn, at random but the same each time."""
    rows_of: dict[Side, list[int]] = defaultdict(list)
    for row in random.Random(0).sample(range(len(sides)), len(sides)):
        for side in sides[row]:
            rows_of[side].append(row)
    return iter(dict.fromkeys(row for turn in zip_longest(*rows_of.values()) for row in turn if row is not None))


def _counted_rows(tokenizer: Tokenizer, documents: Sequence[Document], sides: list[list[Side]]) -> Iterator[_Row]:
    characters = 0
    for row in islice(_taking_turns(sides), MOST_ROWS):
        fields = [_field(tokenizer, text) for text in documents[row]]
        yield _Row(fields, sides[row])
        characters += sum(len(field.text) for field in fields)
        if characters >= MOST_CHARACTERS:
            return


def _field(tokenizer: Tokenizer, text: str) -> _Field:
    if len(text) > 2 * CHARACTERS_AT_AN_END:
        text = f"{text[:CHARACTERS_AT_AN_END]}\n{text[-CHARACTERS_AT_AN_END:]}"
    spans = tokenizer.spans((text,))
    tokens = [(span.start, span.end) for span in spans if span.start is not None and span.end is not None]
    places = find_words(text, tokens)
    return _Field(text, places, [text[place.start : place.end].casefold() for place in places])


def _excerpts(
    tokenizer: Tokenizer, rows: Sequence[_Row], counts: _Counts, token_budget: int
) -> Iterator[tuple[Document, list[Side]]]:
    """What is explained of the first rows. Each of a row's classes takes a pass."""
    spent = 0
    for row in rows:
        document = tuple(_typical_passages(field, row.sides, counts) for field in row.fields)
        cost = len(tokenizer.encode([document])[0]) * len(row.sides)
        # One word can be thousands of tokens of an attachment, and must not end the reading.
        if cost > token_budget // 4:
            continue
        spent += cost
        if spent > token_budget:
            return
        yield document, row.sides


def _typical_passages(field: _Field, sides: list[Side], counts: _Counts) -> str:
    """A short field is whole. A long one keeps the words around those that are most typical of its classes."""
    if len(field.words) <= PASSAGES * (2 * WORDS_ON_EACH_SIDE + 1):
        return field.text
    first_uses = {word: position for position, word in reversed(list(enumerate(field.words)))}
    passages: list[range] = []
    for word in sorted(first_uses, key=lambda word: (-counts.typicality(word, sides), first_uses[word])):
        centre = first_uses[word]
        if not any(centre in passage for passage in passages):
            passages.append(range(centre - WORDS_ON_EACH_SIDE, centre + WORDS_ON_EACH_SIDE + 1))
        if len(passages) == PASSAGES:
            break
    # Passages that overlap are joined, so that no word counts twice.
    kept = [any(position in passage for passage in passages) for position in range(len(field.words))]
    runs = groupby(zip(kept, field.places, strict=True), key=itemgetter(0))
    places = ([place for _, place in run] for is_kept, run in runs if is_kept)
    return "\n".join(field.text[run[0].start : run[-1].end] for run in places)
