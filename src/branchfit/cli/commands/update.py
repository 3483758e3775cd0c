"""`branchfit update`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from branchfit.cli import options
from branchfit.cli.imports import quick_imports
from branchfit.console import log


def update(
    model: options.ModelFolder,
    file: Annotated[str, Argument(metavar="FILE", help="Texts with their right labels, which may be new classes.")],
    out: Annotated[Path, Option(metavar="DIR", help="A new folder, for the new model.")],
    test: Annotated[str | None, Option(metavar="FILE", help="Other labelled rows, to compare old and new on.")] = None,
    validation: Annotated[
        str | None, Option(metavar="FILE", help="Labelled rows that can reject the update, and renew its cut-offs.")
    ] = None,
    redefine: Annotated[
        list[str] | None, Option(metavar="CLASS", help="A class that has a new meaning, which FILE shows.")
    ] = None,
    ngrams: Annotated[bool, Option(help="Remember hard corrections by their rarest words, kept in the head.")] = True,
    head: options.OneHead = None,
    text: options.TextColumns = None,
    label: Annotated[list[str] | None, Option(metavar="NAME", help="The label column; training's by default.")] = None,
    blank: options.Blank = None,
    reading: options.Reading = options.GROUP,
    machine: options.Machine = options.GROUP,
) -> None:
    """Write a new model that has learned FILE's corrections and new classes, and keeps the rest."""
    with quick_imports():
        from branchfit.data.labelled import Labelled
        from branchfit.inference.classifier import Classifier, refuse_if_filled
        from branchfit.inference.model import only_head
        from branchfit.inference.scoring import labelled_rows
        from branchfit.inference.updating import Update
        from branchfit.reports.update import print_update

    refuse_if_filled(out := out.expanduser(), "choose a new folder for --out")
    loaded = machine.open(model)
    chosen = loaded.load_heads([] if head is None else [head])
    name = only_head(chosen, "--head NAME")

    def read(path: str) -> Labelled:
        return labelled_rows(chosen, reading.files(path), text, label, blank)[name]

    corrections = read(file)
    others = {title: read(path) for title, path in (("validation", validation), ("test", test)) if path}
    log.info(f"Learning {len(corrections):,} correction{'s' * (len(corrections) != 1)}")
    done = Update(loaded, chosen[name], corrections, ngrams, redefine or ())
    compared = list(done.on_corrections())
    compared += [done.on_other_rows(title, rows, validates=title == "validation") for title, rows in others.items()]
    Classifier(loaded, loaded.load_heads() | {name: done.new}).save(out)
    print_update(done, compared, out)
