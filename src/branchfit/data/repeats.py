"""Which rows are one piece of evidence, and so share a fold and count once.

Copies of a text are one piece: a model that has seen one knows the others, and new rows will not be among them. A stock
answer, such as "Nothing" in a survey, is different. Many people write it independently and new rows will hold it too,
so each of its rows counts. It is known by being short, and far more often repeated than the file's other texts.
"""

from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Sequence

import numpy as np

from branchfit.data.readers.rows import repeat_key
from branchfit.text.tokenizer import Document

# In UTF-8, which makes it a few words in any script.
_STOCK_ANSWER_BYTES = 32
# A file's usual number of copies is this quantile of its texts', and a stock answer has over twice as many rows.
_USUAL_QUANTILE = 0.95
_TIMES_THE_USUAL = 2

Grouping = Callable[[Sequence[Document]], list[int]]


def repeat_groups(documents: Sequence[Document]) -> list[int]:
    """Each row's group, which is the position of the first row that it repeats or nearly repeats, or else its own."""
    # Here, since SciPy's sparse arrays would slow the start of every prediction.
    from branchfit.data.near_repeats import near_repeats

    if not documents:
        return []
    copies = near_repeats(documents)
    usual = int(np.quantile(list(Counter(copies).values()), _USUAL_QUANTILE, method="lower"))
    short = _short_answers(documents)
    rows_with = Counter(short.values())
    keys: list[Hashable] = list(copies)
    seen: Counter[int] = Counter()
    for row, answer in short.items():
        if rows_with[answer] > _TIMES_THE_USUAL * usual:
            # If the file's texts were copied, so were these.
            keys[row] = (answer, seen[answer] // usual)
            seen[answer] += 1
    return _first_positions(keys)


def members(groups: Iterable[int]) -> list[list[int]]:
    """The positions in each group, in the order in which the groups first appear."""
    by_group: dict[int, list[int]] = {}
    for position, group in enumerate(groups):
        by_group.setdefault(group, []).append(position)
    return list(by_group.values())


def representatives(groups: Iterable[int]) -> list[int]:
    """The first position of each group."""
    return [positions[0] for positions in members(groups)]


def _short_answers(documents: Sequence[Document]) -> dict[int, int]:
    """Their `repeat_key`, by row. Of several fields, the answer is the most varied, and not a survey's question."""
    answers = max(zip(*documents, strict=True), key=lambda field: len(set(field)))
    return {
        row: repeat_key(documents[row])
        for row, answer in enumerate(answers)
        if len(answer.strip().encode()) <= _STOCK_ANSWER_BYTES
    }


def _first_positions(keys: Iterable[Hashable]) -> list[int]:
    firsts: dict[Hashable, int] = {}
    return [firsts.setdefault(key, position) for position, key in enumerate(keys)]
