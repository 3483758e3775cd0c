"""Arguments that several commands share."""

import csv
import os
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from typer import Argument, Option

if TYPE_CHECKING:
    from branchfit.inference.model import Model

ModelFolder = Annotated[str, Argument(metavar="MODEL", help="A run folder, its model/, or hf:owner/name.")]
File = Annotated[str, Argument(metavar="FILE", help="A file, folder or glob, or - for standard input.")]
Heads = Annotated[list[str] | None, Option("--head", metavar="NAME", help="A head to use; all by default.")]
OneHead = Annotated[str | None, Option("--head", metavar="NAME", help="The head, if there are several.")]
TextColumns = Annotated[
    list[str] | None, Option("--text", metavar="NAME", help="The text column; training's by default.")
]
Encoding = Annotated[str, Option(help="The file's text encoding.")]
Columns = Annotated[str | None, Option(metavar="A,B", help="The columns' names, for a table with no header.")]
Out = Annotated[Path | None, Option(help="Write here, not to standard output.")]
To = Annotated[
    Literal["jsonl", "csv", "tsv"] | None, Option(help="The output's format; by --out's extension, or jsonl.")
]
Excel = Annotated[
    Literal["comma", "semicolon"] | None,
    Option(help="Write CSV that Excel opens as it is. With semicolon, as in German, decimals get a comma."),
]
Sheet = Annotated[str | None, Option(metavar="NAME", help="The sheet of a workbook.")]
Format = Annotated[str | None, Option("--format", help="The file's format, if its extension does not say.")]
Blank = Annotated[
    Literal["unlabelled", "no_label"] | None,
    Option(help="What a blank label cell means under multi_label; unlabelled, or as in training, by default."),
]
Device = Annotated[str, Option(help="auto, cpu, cuda or cuda:N.")]
Precision = Annotated[str, Option(help="auto, fp32, bf16, fp16 or int8.")]
Threads = Annotated[int | None, Option(min=1, help="CPU threads; all cores by default.")]

Classes = Annotated[
    str | None,
    Option(metavar="A,B,C", help="The classes' names, or a YAML file of name: description. Enough with no label."),
]

TextFields = Annotated[list[str] | None, Option("--text", metavar="NAME", help="A text column; text by default.")]
LabelColumns = Annotated[list[str] | None, Option("--label", metavar="NAME", help="A label column; label by default.")]
Pretrained = Annotated[
    str | None, Option(metavar="ENCODER", help="hf:owner/name, bundled or a folder; by the text's language by default.")
]
Host = Annotated[str, Option(help="The address to listen on; 0.0.0.0 for all.")]
Port = Annotated[int, Option(min=0, max=65535, help="0 takes a free one.")]
Token = Annotated[str | None, Option(help="Require this bearer token; BRANCHFIT_TOKEN by default.")]

PASS_THROUGH = {"allow_extra_args": True, "ignore_unknown_options": True}


def class_list(given: str) -> str | list[str]:
    """As `data.classes` takes it."""
    if given.lower().endswith((".yaml", ".yml")) or os.path.isfile(given):
        return given
    return list(names(given) or ())


def names(given: str | None) -> tuple[str, ...] | None:
    """From a list with commas. A name that holds one goes in double quotes."""
    if not given:
        return None
    return tuple(name.strip() for name in next(csv.reader([" ".join(given.splitlines())], skipinitialspace=True)))


def token_of(given: str | None) -> str | None:
    # Typer would take an empty variable for none, and so leave open a server that was meant to be closed.
    return os.environ.get("BRANCHFIT_TOKEN") if given is None else given


def open_model(location: str, device: str, precision: str, threads: int | None) -> "Model":
    import torch

    from branchfit.features.compute import Compute
    from branchfit.inference.model import Model

    if threads:
        torch.set_num_threads(threads)
    return Model(location, Compute.choose(device, precision))
