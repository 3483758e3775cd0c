"""Labels that are probably wrong: those that a model which never saw them believes least."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from branchfit.data.repeats import repeat_groups
from branchfit.data.splits import folds
from branchfit.fitting.parts.weighing import Embedded
from branchfit.labelling.classifier import Learner
from branchfit.labelling.labels import classes_in
from branchfit.tasks.cell import Cell
from branchfit.text.tokenizer import Document

_FOLDS, _MOST_SET_ASIDE = 5, 0.1
_ROWS_TO_KNOW_A_CLASS = 4
# The order of the doubts has settled by then.
_MOST_ITERATIONS = 20


class Doubts(NamedTuple):
    scores: Tensor
    """From 0 to 1."""
    suggested: list[Cell]


def find_doubts(learner: Learner, documents: Sequence[Document], texts: Embedded, cells: Sequence[Cell]) -> Doubts:
    """Wrong labels mislead the model that is to find them, so a second one learns without the likeliest of them."""
    task, targets = learner.task, learner.task.targets(cells)
    strata = task.strata(cells)
    groups = repeat_groups(documents)

    def held_out(learned: Sequence[int], seed: int) -> Doubts:
        dealt = folds(documents, strata, _FOLDS, seed, lambda _: groups)
        logits, guesses = learner.held_out(texts, targets, dealt, learned, _MOST_ITERATIONS)
        return Doubts(task.doubts(logits, targets), [guesses[row] for row in range(len(cells))])

    first = held_out(range(len(cells)), seed=0)
    worst = first.scores.argsort(descending=True)[: round(_MOST_SET_ASIDE * len(cells))].tolist()
    aside = {row for row in worst if first.suggested[row] != cells[row]}
    return held_out([row for row in range(len(cells)) if row not in aside], seed=1)


def small_classes(cells: Sequence[Cell]) -> set[str]:
    """A model that leaves out one of their rows has hardly seen the class, and doubts the row even if it is right."""
    counts = Counter(name for cell in cells for name in classes_in(cell))
    return {name for name, count in counts.items() if count < _ROWS_TO_KNOW_A_CLASS}
