"""`branchfit discover`."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from typer import Option

from branchfit.cli import options
from branchfit.cli.imports import quick_imports
from branchfit.cli.output import opened, print_json, refuse_to_overwrite
from branchfit.cli.teaching import Teaching
from branchfit.console import log
from branchfit.errors import BranchFitError


def discover(
    file: options.File,
    n: Annotated[int | None, Option("-n", min=2, help="How many themes; chosen from the texts by default.")] = None,
    out: Annotated[
        Path | None, Option(metavar="CLASSES.yaml", help="Also write the themes here, for --classes.")
    ] = None,
    teaching: Teaching = options.GROUP,
    text: options.TextFields = None,
    pretrained: options.Pretrained = None,
    reading: options.Reading = options.GROUP,
    device: options.Device = "auto",
) -> None:
    """Propose themes for FILE's texts, each with a name, keywords, a share and typical texts."""
    from branchfit.data.readers.rows import Rows

    source = reading.files(file)
    out = out and out.expanduser()
    refuse_to_overwrite(out, "--out", source.includes)
    if out and out.suffix.lower() not in (".yaml", ".yml", ""):
        raise BranchFitError("--out writes the themes as classes, so name a .yaml file. Standard output has their rows")
    documents = [row.document for row in Rows(source, text or ["text"])]

    with quick_imports():
        from branchfit.labelling.themes.discovery import classes_yaml, discover_themes

    themes = discover_themes(documents, n, pretrained or "auto", device)
    if teaching.teacher:
        from branchfit.teaching.themes import named_themes

        themes = named_themes(teaching.request(), themes, documents)
    if out:
        with opened(out) as stream:
            stream.write(classes_yaml(themes).encode())
    for theme in themes:
        print_json(asdict(theme))
    for theme in themes:
        log.info(f"{theme.share:6.1%}  {theme.name}")
