"""`branchfit predict` and `branchfit evaluate`."""

import json
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, BinaryIO

from typer import Option, Typer

from branchfit.cli import options
from branchfit.errors import BranchFitError
from branchfit.files import atomic

commands = Typer()


@commands.command()
def predict(
    model: options.ModelFolder,
    file: options.File,
    heads: options.Heads = None,
    out: Annotated[Path | None, Option(help="Write here, not to standard output.")] = None,
    text: options.TextColumns = None,
    encoding: options.Encoding = "utf-8",
    file_format: options.Format = None,
    device: options.Device = "auto",
    precision: options.Precision = "auto",
    threads: options.Threads = None,
) -> None:
    """Print one JSON line for each row of FILE, in order."""
    from branchfit.data.formats import ReadOptions
    from branchfit.data.sources import Files
    from branchfit.inference.scoring import predict_rows

    source = Files(file, ReadOptions(encoding, format=file_format))
    if out and (out.is_dir() or source.includes(out)):
        raise BranchFitError(f"--out {out} is a folder or an input file: name a new file")
    loaded = options.open_model(model, device, precision, threads)
    with output(out) as stream:
        for _, prediction in predict_rows(loaded, loaded.load_heads(heads or ()), source, text):
            stream.write(json_line(prediction))


@commands.command()
def evaluate(
    model: options.ModelFolder,
    file: options.File,
    heads: options.Heads = None,
    text: options.TextColumns = None,
    label: Annotated[str | None, Option(metavar="NAME", help="The label column; training's by default.")] = None,
    encoding: options.Encoding = "utf-8",
    file_format: options.Format = None,
    device: options.Device = "auto",
    precision: options.Precision = "auto",
    threads: options.Threads = None,
) -> None:
    """Print the model's scores on the labelled rows of FILE, as JSON."""
    from branchfit.data.formats import ReadOptions
    from branchfit.data.sources import Files
    from branchfit.inference.scoring import evaluate_rows

    source = Files(file, ReadOptions(encoding, format=file_format))
    loaded = options.open_model(model, device, precision, threads)
    sys.stdout.buffer.write(json_line(evaluate_rows(loaded, loaded.load_heads(heads or ()), source, text, label)))


def json_line(value: object) -> bytes:
    """UTF-8, whatever the console's code page is. JSON lets the C1 controls through, and terminals obey them."""
    line = json.dumps(value, ensure_ascii=False)
    return re.sub("[\x7f-\x9f]", lambda found: f"\\u{ord(found[0]):04x}", line).encode() + b"\n"


@contextmanager
def output(path: Path | None) -> Iterator[BinaryIO]:
    if path is None:
        yield sys.stdout.buffer
        sys.stdout.buffer.flush()
    elif path.exists() and not path.is_file():
        # A pipe or a device must be written to, not replaced.
        with path.open("wb") as stream:
            yield stream
    else:
        with atomic(path.resolve()) as scratch, scratch.open("wb") as stream:
            yield stream
