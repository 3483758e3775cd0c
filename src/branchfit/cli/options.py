"""Arguments that several commands share."""

import csv
import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import wraps
from inspect import Parameter, Signature, signature
from typing import TYPE_CHECKING, Annotated, Any, Literal

from typer import Argument, Option

if TYPE_CHECKING:
    from branchfit.data.readers.records import ReadOptions
    from branchfit.data.readers.sources import Files
    from branchfit.inference.model import Model

ModelFolder = Annotated[str, Argument(metavar="MODEL", help="A run folder, its model/, or hf:owner/name.")]
File = Annotated[str, Argument(metavar="FILE", help="A file, folder or glob, or - for standard input.")]
Heads = Annotated[list[str] | None, Option("--head", metavar="NAME", help="A head to use; all by default.")]
OneHead = Annotated[str | None, Option("--head", metavar="NAME", help="The head, if there are several.")]
TextColumns = Annotated[
    list[str] | None, Option("--text", metavar="NAME", help="The text column; training's by default.")
]
Blank = Annotated[
    Literal["unlabelled", "no_label"] | None,
    Option(help="What a blank label cell means under multi_label; unlabelled, or as in training, by default."),
]
Device = Annotated[str, Option(help="auto, cpu, cuda or cuda:N.")]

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

GROUP: Any = object()
"""The default of a parameter whose type is a dataclass of options, which several commands can then share."""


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


@dataclass(frozen=True)
class Reading:
    """How to read FILE."""

    encoding: Annotated[str, Option(help="The file's text encoding.")] = "utf-8"
    columns: Annotated[str | None, Option(metavar="A,B", help="The columns' names, for a table with no header.")] = None
    sheet: Annotated[str | None, Option(metavar="NAME", help="The sheet of a workbook.")] = None
    format: Annotated[str | None, Option(help="The file's format, if its extension does not say.")] = None

    def options(self) -> "ReadOptions":
        from branchfit.data.readers.records import ReadOptions

        return ReadOptions(self.encoding, self.sheet, self.format, names(self.columns))

    def files(self, location: str, steady: bool = False) -> "Files":
        from branchfit.data.readers.sources import Files

        return Files(location, self.options(), steady)


@dataclass(frozen=True)
class Machine:
    """Where a model runs."""

    device: Device = "auto"
    precision: Annotated[str, Option(help="auto, fp32, bf16, fp16 or int8.")] = "auto"
    threads: Annotated[int | None, Option(min=1, help="CPU threads; all cores by default.")] = None

    def open(self, location: str) -> "Model":
        import torch

        from branchfit.features.compute import Compute
        from branchfit.inference.model import Model

        if self.threads:
            torch.set_num_threads(self.threads)
        return Model(location, Compute.choose(self.device, self.precision))


def with_groups(command: Callable[..., Any]) -> Callable[..., Any]:
    """The command as Typer needs it, with the fields of each `GROUP` as parameters of its own."""
    groups, flat = {}, list[Parameter]()
    for name, parameter in signature(command).parameters.items():
        if parameter.default is GROUP:
            groups[name] = with_groups(parameter.annotation)
        flat += signature(groups[name]).parameters.values() if name in groups else [parameter]

    @wraps(command, updated=())
    def call(**values: object) -> Any:
        for name, group in groups.items():
            values[name] = group(**{field: values.pop(field) for field in signature(group).parameters})
        return command(**values)

    call.__signature__ = Signature(flat)  # type: ignore[attr-defined]
    call.__annotations__ = {parameter.name: parameter.annotation for parameter in flat}
    return call
