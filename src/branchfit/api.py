"""`branchfit.fit`: the command of that name, for texts in memory."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from branchfit.errors import BranchFitError
from branchfit.files import TemporaryFolder, write_json
from branchfit.inference.classifier import Classifier, load_temporary
from branchfit.inference.given_labels import label_values, refuse_continuous
from branchfit.inference.texts import training_documents
from branchfit.tasks.cell import Value, as_value
from branchfit.training.in_process import train_on_rows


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
    fields, documents = training_documents(texts)
    cells: list[Value] = [""] * len(documents) if labels is None else label_values(labels)
    if len(cells) != len(documents) or not cells:
        raise BranchFitError(f"there are {len(documents):,} texts and {len(cells):,} labels: give one for each")
    if classes is None and all(cell == "" for cell in cells):
        raise BranchFitError("no text has a label: give some, or name the classes with classes=[…]")
    if isinstance(classes, str):
        raise BranchFitError("classes is one string: give a list of names, or a mapping of names to descriptions")
    task = task or ("multi_label" if any(isinstance(cell, list) for cell in cells) else "single_label")
    if task == "single_label":
        refuse_continuous(cells)
    rows = list(zip(documents, cells, strict=True))
    if task == "multi_label":
        # A file's empty cell would say that no label applies, as an empty list does here.
        rows = [row for row in rows if row[1] != ""]
    named = classes if classes is None or isinstance(classes, Mapping) else [str(as_value(name)) for name in classes]
    values = {"experiment": "auto", "task": task, "pretrained": pretrained, "seed": seed, "data.classes": named}
    files = TemporaryFolder()
    scores = train_on_rows(fields, rows, values | dict(settings or {}), device, files.path / "model", scored=True)
    write_json(files.path / "metrics.json", scores)
    return load_temporary(files, device)
