"""`branchfit drift`."""

import sys
from typing import Annotated

from typer import Option, Typer

from branchfit.cli import options
from branchfit.cli.imports import quick_imports
from branchfit.cli.output import json_line
from branchfit.console import log

commands = Typer()


@commands.command()
def drift(
    model: options.ModelFolder,
    file: options.File,
    shown: Annotated[int, Option("-n", min=0, help="How many of the most novel texts to show.")] = 10,
    head: options.OneHead = None,
    text: options.TextColumns = None,
    encoding: options.Encoding = "utf-8",
    columns: options.Columns = None,
    sheet: options.Sheet = None,
    file_format: options.Format = None,
    device: options.Device = "auto",
    precision: options.Precision = "auto",
    threads: options.Threads = None,
) -> None:
    """Compare FILE's texts with the model's training data, and print the result as JSON."""
    with quick_imports():
        from branchfit.data.readers.records import ReadOptions
        from branchfit.data.readers.rows import Rows
        from branchfit.data.readers.sources import Files
        from branchfit.inference import drift as comparison
        from branchfit.inference.model import only_head
        from branchfit.inference.scoring import text_columns

    source = Files(file, ReadOptions(encoding, sheet, file_format, options.names(columns)))
    loaded = options.open_model(model, device, precision, threads)
    heads = loaded.load_heads([] if head is None else [head])
    chosen = heads[only_head(heads, "--head NAME")]
    rows = Rows(source, text_columns(heads, text))
    found = comparison.drift(loaded, chosen, rows, shown)
    sys.stdout.buffer.write(json_line(found))
    sys.stdout.buffer.flush()
    log.info(comparison.in_words(found, chosen))
