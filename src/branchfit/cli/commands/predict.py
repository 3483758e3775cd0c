"""`branchfit predict` and `branchfit evaluate`."""

import sys
from pathlib import Path
from typing import Annotated

from typer import Option, Typer

from branchfit.cli import options
from branchfit.cli.imports import quick_imports
from branchfit.cli.output import Destination, Predicted, json_line
from branchfit.errors import BranchFitError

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
    shards: Annotated[
        Path | None,
        Option(
            metavar="DIR", help="Keep finished parts here, so that the command resumes, and several share its work."
        ),
    ] = None,
    text: options.TextColumns = None,
    encoding: options.Encoding = "utf-8",
    columns: options.Columns = None,
    sheet: options.Sheet = None,
    file_format: options.Format = None,
    device: options.Device = "auto",
    precision: options.Precision = "auto",
    threads: options.Threads = None,
) -> None:
    """Predict each row of FILE, in order: a JSON line each, or CSV beside the file's own columns."""
    with quick_imports():
        from branchfit.data.readers.records import ReadOptions
        from branchfit.data.readers.sources import Files
        from branchfit.inference.scoring import predict_rows, warning_of_unread

    reading = ReadOptions(encoding, sheet, file_format, options.names(columns))
    source = Files(file, reading, steady=shards is not None)
    destination = Destination.chosen(out, to, excel, source.includes)
    if shards:
        if not destination.is_file:
            raise BranchFitError("--shards ends by joining the parts in one file: name it with --out")
        device, threads = _own_share(device, threads)
    loaded = options.open_model(model, device, precision, threads)
    chosen = loaded.load_heads(heads or ())

    def write(predicted: Predicted) -> None:
        destination.write(warning_of_unread(predicted), with_input)

    if shards and destination.path:
        from branchfit.inference.shards import Shards

        form = (destination.separator, destination.for_excel, with_input)
        shared = Shards(shards.expanduser(), loaded, chosen, source, text, min_accuracy)
        shared.complete(destination.path, form, write)
    else:
        write(predict_rows(loaded, chosen, source, text, min_accuracy))


def _own_share(device: str, threads: int | None) -> tuple[str, int | None]:
    """Of the node's GPUs and cores, if `srun` or `torchrun` started this process."""
    from branchfit.distributed.placement import launched_ranks, rank_compute, rank_threads
    from branchfit.settings.trainer import TrainerSettings

    if ranks := launched_ranks(anywhere := TrainerSettings()):
        if device in ("auto", "cuda"):
            device = str(rank_compute(anywhere.model_copy(update={"accelerator": device}), ranks).device)
        threads = threads or rank_threads(anywhere, ranks)
    return device, threads


@commands.command()
def evaluate(
    model: options.ModelFolder,
    file: options.File,
    heads: options.Heads = None,
    text: options.TextColumns = None,
    label: Annotated[list[str] | None, Option(metavar="NAME", help="The label column; training's by default.")] = None,
    blank: options.Blank = None,
    encoding: options.Encoding = "utf-8",
    columns: options.Columns = None,
    sheet: options.Sheet = None,
    file_format: options.Format = None,
    device: options.Device = "auto",
    precision: options.Precision = "auto",
    threads: options.Threads = None,
) -> None:
    """Print the model's scores on the labelled rows of FILE, as JSON."""
    with quick_imports():
        from branchfit.data.readers.records import ReadOptions
        from branchfit.data.readers.sources import Files
        from branchfit.inference.scoring import evaluate_rows

    source = Files(file, ReadOptions(encoding, sheet, file_format, options.names(columns)))
    loaded = options.open_model(model, device, precision, threads)
    chosen = loaded.load_heads(heads or ())
    source = source.narrowed("test", "validation")
    sys.stdout.buffer.write(json_line(evaluate_rows(loaded, chosen, source, text, label, blank)))
