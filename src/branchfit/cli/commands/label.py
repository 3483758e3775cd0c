"""`branchfit label`, `branchfit suggest` and `branchfit audit`."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from typer import Argument, Option

from branchfit.cli import options
from branchfit.cli.imports import quick_imports
from branchfit.cli.output import Destination
from branchfit.cli.teaching import Teaching
from branchfit.errors import BranchFitError

if TYPE_CHECKING:
    from branchfit.data.readers.rows import Row
    from branchfit.labelling.pool import TextFile

File = Annotated[str, Argument(metavar="FILE", help="A file, folder or glob of texts. It is never changed.")]
Task = Annotated[Literal["single_label", "multi_label"], Option(help="Whether a text has one class or any number.")]
Count = Annotated[int, Option("-n", min=1, help="How many rows.")]
# The readers' messages name these settings, which here would reach only the final training.
_OPTIONS = {"data.text": "--text", "data.label": "--label", "data.classes": "--classes", "task": "--task"}


@dataclass(frozen=True)
class Texts:
    """How to read FILE's texts and labels, and what encodes them."""

    text: options.TextFields = None
    label: options.LabelColumns = None
    task: Task = "single_label"
    pretrained: options.Pretrained = None
    reading: options.Reading = options.GROUP
    device: options.Device = "auto"

    def file(self, location: str) -> "TextFile":
        from branchfit.labelling.pool import TextFile

        text = tuple(self.text or ["text"])
        return TextFile(location, self.reading.options(), text, tuple(self.label or ["label"]), self.task)


def label(
    file: File,
    overrides: Annotated[list[str] | None, Argument(metavar="[KEY=VALUE]...", help="For the final training.")] = None,
    project: Annotated[
        Path | None, Option(metavar="DIR", help="Where labels are kept; NAME-labels by default.")
    ] = None,
    classes: options.Classes = None,
    port: options.Port = 8100,
    host: options.Host = "127.0.0.1",
    token: options.Token = None,
    teaching: Teaching = options.GROUP,
    texts: Texts = options.GROUP,
) -> None:
    """Label FILE's texts in the browser, with a model that learns as you go."""
    from branchfit.labelling.page.server import Job
    from branchfit.labelling.page.server import label as serve_page

    source = texts.file(file)
    for setting in (override.partition("=")[0] for override in overrides or ()):
        if setting in _OPTIONS:
            raise BranchFitError(f"{setting} would apply only to the final training: use {_OPTIONS[setting]}")
    # Now, and not after ten minutes of labelling.
    source.source()
    if overrides:
        from branchfit.settings.auto import fit_settings

        fit_settings({"task": texts.task, "data.train": file}, overrides)
    name = re.sub(r"[*?\[\]]", "", Path(file).expanduser().absolute().name.partition(".")[0]) or "texts"
    folder = project.expanduser() if project else Path(f"{name}-labels")
    job = Job(source, folder, _classes(classes), texts.pretrained or "auto", texts.device, overrides or ())
    if teaching.teacher:
        from branchfit.teaching.disputes import answers_for_the_page

        job = job._replace(ask_teacher=partial(answers_for_the_page, teaching.request(), source.text))
    serve_page(job, host, port, options.token_of(token))


def suggest(
    file: File,
    count: Count = 20,
    classes: options.Classes = None,
    destination: Destination = options.GROUP,
    texts: Texts = options.GROUP,
) -> None:
    """Print the rows of FILE that are best to label next. It may be partly labelled."""
    with quick_imports():
        from branchfit.labelling.offline import suggest_rows
        from branchfit.labelling.pool import Pool

    source = texts.file(file)
    destination.check(source.source().includes)
    named, pool = _classes(classes), Pool.read(source)
    chosen = suggest_rows(pool, named, texts.task, count, texts.pretrained or "auto", texts.device)
    destination.write_findings(_with_rows(source, {pool.numbers[row]: {} for row in chosen}))


def audit(
    file: File,
    count: Count = 50,
    classes: options.Classes = None,
    destination: Destination = options.GROUP,
    texts: Texts = options.GROUP,
) -> None:
    """Print the labels of FILE that are probably wrong, likeliest first."""
    with quick_imports():
        from branchfit.data.labelled import labelled
        from branchfit.labelling.offline import audit_rows

    source = texts.file(file)
    destination.check(source.source().includes)
    named, rows = _classes(classes), labelled(source.labelled_rows(with_model_labels=True))
    scores, suggested = audit_rows(
        rows.documents, rows.cells, named, texts.task, texts.pretrained or "auto", texts.device
    )
    findings = {
        rows.numbers[at]: {"label": rows.cells[at], "suggested": suggested[at], "score": round(float(scores[at]), 6)}
        for at in scores.argsort(descending=True, stable=True)[:count].tolist()
    }
    destination.write_findings(_with_rows(source, findings))


def _classes(given: str | None) -> dict[str, str]:
    from branchfit.data.class_names import checked_classes

    return checked_classes(given and options.class_list(given))


def _with_rows(file: "TextFile", findings: dict[int, dict[str, Any]]) -> Iterator[tuple["Row", dict[str, Any]]]:
    from branchfit.data.readers.rows import Rows

    rows = {row.number: row for row in Rows(file.source(), file.text) if row.number in findings}
    for number, finding in findings.items():
        document = rows[number].document
        text = dict(zip(file.text, document, strict=True)) if document[1:] else document[0]
        yield rows[number], {"row": number, "text": text, **finding}
