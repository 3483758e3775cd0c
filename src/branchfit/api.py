"""`branchfit.fit`, `suggest` and `audit`: the commands of those names, for texts in memory."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from numpy.typing import NDArray

from branchfit.cache import cache_folder
from branchfit.data.class_names import checked_classes
from branchfit.data.labelled import labelled
from branchfit.data.table import Table, reading_task
from branchfit.errors import BranchFitError
from branchfit.features.compute import Compute
from branchfit.inference.classifier import Classifier, load_in_memory
from branchfit.labelling.offline import audit_rows, suggest_rows
from branchfit.labelling.pool import Pool, text_key
from branchfit.tasks.cell import as_value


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

    settings = dict(settings or {})
    table = Table.of(texts, labels, reading_task(task, settings))
    if classes is None and not table.rows:
        raise BranchFitError("no text has a label: give some, or name the classes with classes=[…]")
    cells = {row.number: row.cells[0] for row in table.rows}
    rows = [(document, cells.get(number, "")) for number, document in enumerate(table.documents)]
    values: dict[str, Any] = {"experiment": "auto", "task": table.kind, "pretrained": pretrained, "seed": seed}
    values |= {"data.classes": _named(classes)} | settings
    if values["experiment"] is None:
        del values["experiment"]
    elif pretrained == "auto" and "pretrained" not in settings:
        del values["pretrained"]
    cache = cache_folder(settings["cache"]) if settings.get("cache") else None
    compute = Compute.choose(device, settings.get("trainer.precision", "auto"))
    with TemporaryDirectory() as folder:
        scores = train_on_rows(table.fields, rows, values, device, Path(folder))
        return load_in_memory(Path(folder), compute, scores, cache)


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
    table = Table.of(texts, labels)
    given = labelled(reversed(table.rows))
    pool = Pool.of(enumerate(table.documents), dict(zip(map(text_key, given.documents), given.cells, strict=True)))
    chosen = suggest_rows(pool, checked_classes(_named(classes)), table.kind, n, str(pretrained), device)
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
    table = Table.of(texts, labels)
    given = labelled(table.rows)
    named = checked_classes(_named(classes))
    audited = audit_rows(given.documents, given.cells, named, table.kind, str(pretrained), device)
    scores = np.zeros(len(table.documents))
    scores[given.numbers] = audited.scores.numpy()
    return scores


def _named(classes: Sequence[str] | Mapping[str, str] | None) -> list[str] | Mapping[str, str] | None:
    if isinstance(classes, str):
        raise BranchFitError("classes is one string: give a list of names, or a mapping of names to descriptions")
    return classes if classes is None or isinstance(classes, Mapping) else [str(as_value(name)) for name in classes]
