"""Labels as a caller in Python gives them."""

from collections.abc import Iterable, Sequence
from typing import Any

from branchfit.data.labelled import Labelled
from branchfit.errors import BranchFitError
from branchfit.tasks.base import Task
from branchfit.tasks.cell import Literal, Value, as_value
from branchfit.text.tokenizer import Document


def label_values(labels: Iterable[Any]) -> list[Value]:
    """As a file would hold them. A missing one is empty."""
    if isinstance(labels, str | dict) or getattr(labels, "ndim", 1) > 1:
        raise BranchFitError("labels must hold one item for each text: a label, a list of labels, or None")
    return [as_value(label) for label in labels]


def labelled_documents(documents: Sequence[Document], labels: Iterable[Any], task: Task) -> Labelled:
    """Those that have a label, numbered by their positions."""
    values = label_values(labels)
    if len(values) != len(documents):
        raise BranchFitError(f"there are {len(documents):,} texts and {len(values):,} labels: give one for each")
    positions = [position for position, value in enumerate(values) if value != ""]
    cells = task.column([task.cell({"label": values[position]}) for position in positions])
    kept = {position: cell for position, cell in zip(positions, cells, strict=True) if cell is not None}
    return Labelled([documents[position] for position in kept], list(kept.values()), list(kept))


def refuse_continuous(values: Sequence[Value]) -> None:
    """Half stars repeat, and can be classes. Measurements do not."""
    given = [value for value in values if isinstance(value, str) and value]
    if any(isinstance(value, Literal) and "." in value for value in given) and 2 * len(set(given)) > len(given):
        raise BranchFitError(
            f"the labels are continuous, with {len(set(given)):,} values in {len(given):,} rows: "
            "use task='regression', or give the classes as strings"
        )
