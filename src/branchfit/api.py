"""`branchfit.fit`, `suggest` and `audit`: the commands of those names, for texts in memory."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from branchfit.data.class_names import checked_classes
from branchfit.errors import BranchFitError
from branchfit.files import TemporaryFolder, write_json
from branchfit.inference.classifier import Classifier, load_temporary
from branchfit.inference.given_labels import label_values, labelled_documents, refuse_continuous
from branchfit.inference.texts import training_documents
from branchfit.labelling.offline import audit_rows, suggest_rows
from branchfit.labelling.pool import Pool, new_task, text_key
from branchfit.tasks.cell import Cell, Value, as_value
from branchfit.text.tokenizer import Document


def fit(
    texts: Any,
    labels: Iterable[Any] | None = None,
    classes: Sequence[str] | Mapping[str, str] | None = None,
    *,
    task: str | None = None,
    pretrained: str | Path = "auto",
    seed: int = 0,
    device: str = "auto",
    settings: Mapping[str, Any] | None = None,
) -> Classifier:
    """Train the best classifier that these labels allow, with nothing to set.

    `texts` are a list, an array, a series, or a data frame with a column for each field. `labels` has one for each
    text: None for an unlabelled one, or a list for `multi_label`. Labels come back as text. `classes` are the classes'
    names, or a mapping of names to descriptions, and are enough without any label. `task` is needed only for
    `regression`. `settings` holds any other setting by its dotted key.
    """
    from branchfit.training.in_process import train_on_rows

    fields, documents = training_documents(texts)
    cells, task = _cells_and_task(labels, len(documents), task)
    if classes is None and all(cell == "" for cell in cells):
        raise BranchFitError("no text has a label: give some, or name the classes with classes=[…]")
    rows = list(zip(documents, cells, strict=True))
    named = _named(classes)
    values = {"experiment": "auto", "task": task, "pretrained": pretrained, "seed": seed, "data.classes": named}
    files = TemporaryFolder()
    scores = train_on_rows(fields, rows, values | dict(settings or {}), device, files.path / "model")
    write_json(files.path / "metrics.json", scores)
    return load_temporary(files, device, "auto", settings)


def suggest(
    texts: Any,
    labels: Iterable[Any] | None = None,
    n: int = 20,
    *,
    classes: Sequence[str] | Mapping[str, str] | None = None,
    pretrained: str | Path = "auto",
    device: str = "auto",
) -> list[int]:
    """The positions of the `n` texts that are best to label next, best first.

    The arguments are as in `fit`, so None in `labels` marks an unlabelled text. A repeated text is suggested once.
    """
    documents = training_documents(texts)[1]
    cells, task = _labelled_cells(labels, documents)
    pool = Pool.of(enumerate(documents), {text_key(documents[at]): cell for at, cell in reversed(cells.items())})
    chosen = suggest_rows(pool, checked_classes(_named(classes)), task, n, str(pretrained), device)
    return [pool.numbers[row] for row in chosen]


def audit(
    texts: Any,
    labels: Iterable[Any],
    *,
    classes: Sequence[str] | Mapping[str, str] | None = None,
    pretrained: str | Path = "auto",
    device: str = "auto",
) -> NDArray[np.float64]:
    """A score from 0 to 1 for each text: the higher, the likelier that its label is wrong. With no label it is 0."""
    documents = training_documents(texts)[1]
    cells, task = _labelled_cells(labels, documents)
    own, named = [documents[at] for at in cells], checked_classes(_named(classes))
    scores = np.zeros(len(documents))
    scores[list(cells)] = audit_rows(own, list(cells.values()), named, task, str(pretrained), device).scores.numpy()
    return scores


def _cells_and_task(labels: Iterable[Any] | None, texts: int, task: str | None = None) -> tuple[list[Value], str]:
    cells: list[Value] = [""] * texts if labels is None else label_values(labels)
    if len(cells) != texts or not cells:
        raise BranchFitError(f"there are {texts:,} texts and {len(cells):,} labels: give one for each")
    task = task or ("multi_label" if any(isinstance(cell, list) for cell in cells) else "single_label")
    if task == "single_label":
        refuse_continuous(cells)
    return cells, task


def _labelled_cells(labels: Iterable[Any] | None, documents: Sequence[Document]) -> tuple[dict[int, Cell], str]:
    """By position, and their task."""
    values, kind = _cells_and_task(labels, len(documents))
    rows = labelled_documents(documents, values, new_task(kind))
    return dict(zip(rows.numbers, rows.cells, strict=True)), kind


def _named(classes: Sequence[str] | Mapping[str, str] | None) -> list[str] | Mapping[str, str] | None:
    if isinstance(classes, str):
        raise BranchFitError("classes is one string: give a list of names, or a mapping of names to descriptions")
    return classes if classes is None or isinstance(classes, Mapping) else [str(as_value(name)) for name in classes]
