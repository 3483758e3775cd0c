"""`branchfit predict` and `branchfit evaluate`."""

import sys
from pathlib import Path
from typing import Annotated, Literal

from typer import Option, Typer

from branchfit.cli import options
from branchfit.cli.output import json_line, opened, write_csv, write_jsonl
from branchfit.errors import BranchFitError

commands = Typer()

_SEPARATORS = {"csv": ",", "tsv": "\t"}
_NOT_WRITTEN = ("xlsx", "xls", "ods", "parquet", "gz")


@commands.command()
def predict(
    model: options.ModelFolder,
    file: options.File,
    heads: options.Heads = None,
    out: Annotated[Path | None, Option(help="Write here, not to standard output.")] = None,
    to: Annotated[
        Literal["jsonl", "csv", "tsv"] | None, Option(help="The output's format; by --out's extension, or jsonl.")
    ] = None,
    with_input: Annotated[bool, Option("--with-input", help="Add each row's columns to its JSON line.")] = False,
    text: options.TextColumns = None,
    encoding: options.Encoding = "utf-8",
    sheet: options.Sheet = None,
    file_format: options.Format = None,
    device: options.Device = "auto",
    precision: options.Precision = "auto",
    threads: options.Threads = None,
) -> None:
    """Predict each row of FILE, in order: a JSON line each, or CSV beside the file's own columns."""
    from branchfit.data.readers.formats import ReadOptions
    from branchfit.data.readers.sources import Files
    from branchfit.inference.scoring import predict_rows

    source = Files(file, ReadOptions(encoding, sheet, file_format))
    out = out and out.expanduser()
    if out and (out.is_dir() or source.includes(out)):
        raise BranchFitError(f"--out {out} is a folder or an input file: name a new file")
    kind = to or (out.suffix.lower()[1:] if out else "jsonl")
    if kind in _NOT_WRITTEN:
        raise BranchFitError(f"predictions cannot be written as .{kind}: name a .csv, .tsv or .jsonl file")
    loaded = options.open_model(model, device, precision, threads)
    predicted = predict_rows(loaded, loaded.load_heads(heads or ()), source, text)
    with opened(out) as stream:
        if separator := _SEPARATORS.get(kind):
            write_csv(stream, predicted, separator)
        else:
            write_jsonl(stream, predicted, with_input)


@commands.command()
def evaluate(
    model: options.ModelFolder,
    file: options.File,
    heads: options.Heads = None,
    text: options.TextColumns = None,
    label: Annotated[list[str] | None, Option(metavar="NAME", help="The label column; training's by default.")] = None,
    encoding: options.Encoding = "utf-8",
    sheet: options.Sheet = None,
    file_format: options.Format = None,
    device: options.Device = "auto",
    precision: options.Precision = "auto",
    threads: options.Threads = None,
) -> None:
    """Print the model's scores on the labelled rows of FILE, as JSON."""
    from branchfit.data.readers.formats import ReadOptions
    from branchfit.data.readers.sources import Files
    from branchfit.inference.scoring import evaluate_rows

    source = Files(file, ReadOptions(encoding, sheet, file_format))
    loaded = options.open_model(model, device, precision, threads)
    sys.stdout.buffer.write(json_line(evaluate_rows(loaded, loaded.load_heads(heads or ()), source, text, label)))
