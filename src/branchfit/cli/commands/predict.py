"""`branchfit predict` and `branchfit evaluate`."""

import sys
from typing import Annotated

from typer import Option, Typer

from branchfit.cli import options
from branchfit.cli.output import Destination, json_line

commands = Typer()


@commands.command()
def predict(
    model: options.ModelFolder,
    file: options.File,
    heads: options.Heads = None,
    out: options.Out = None,
    to: options.To = None,
    excel: options.Excel = None,
    with_input: Annotated[bool, Option("--with-input", help="Add each row's columns to its JSON line.")] = False,
    min_accuracy: Annotated[
        float | None,
        Option(metavar="0.95", help="Mark the rows that a person should review, for the others to be this accurate."),
    ] = None,
    text: options.TextColumns = None,
    encoding: options.TrainedEncoding = None,
    columns: options.Columns = None,
    sheet: options.Sheet = None,
    file_format: options.Format = None,
    device: options.Device = "auto",
    precision: options.Precision = "auto",
    threads: options.Threads = None,
) -> None:
    """Predict each row of FILE, in order: a JSON line each, or CSV beside the file's own columns."""
    from branchfit.data.readers.records import ReadOptions
    from branchfit.data.readers.sources import Files
    from branchfit.inference.scoring import predict_rows, read_as_trained

    source = Files(file, ReadOptions(encoding or "utf-8", sheet, file_format, options.names(columns)))
    destination = Destination.chosen(out, to, excel, source.includes)
    loaded = options.open_model(model, device, precision, threads)
    chosen = loaded.load_heads(heads or ())
    source = source if encoding else read_as_trained(source, chosen)
    destination.write(predict_rows(loaded, chosen, source, text, min_accuracy), with_input)


@commands.command()
def evaluate(
    model: options.ModelFolder,
    file: options.File,
    heads: options.Heads = None,
    text: options.TextColumns = None,
    label: Annotated[list[str] | None, Option(metavar="NAME", help="The label column; training's by default.")] = None,
    encoding: options.TrainedEncoding = None,
    columns: options.Columns = None,
    sheet: options.Sheet = None,
    file_format: options.Format = None,
    device: options.Device = "auto",
    precision: options.Precision = "auto",
    threads: options.Threads = None,
) -> None:
    """Print the model's scores on the labelled rows of FILE, as JSON."""
    from branchfit.data.readers.records import ReadOptions
    from branchfit.data.readers.sources import Files
    from branchfit.inference.scoring import evaluate_rows, read_as_trained

    source = Files(file, ReadOptions(encoding or "utf-8", sheet, file_format, options.names(columns)))
    loaded = options.open_model(model, device, precision, threads)
    chosen = loaded.load_heads(heads or ())
    source = (source if encoding else read_as_trained(source, chosen)).narrowed("test", "validation")
    sys.stdout.buffer.write(json_line(evaluate_rows(loaded, chosen, source, text, label)))
