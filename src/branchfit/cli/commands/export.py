"""`branchfit export`."""

from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option, Typer

from branchfit.cli import options
from branchfit.console import log
from branchfit.errors import BranchFitError
from branchfit.extras import require

commands = Typer()


@commands.command()
def export(
    model: options.ModelFolder,
    out: Annotated[Path, Argument(metavar="OUT.onnx", help="The file to write.")],
    head: Annotated[str | None, Option(metavar="NAME", help="The head, if there are several.")] = None,
    precision: Annotated[
        Literal["auto", "fp32"],
        Option(help="auto keeps a transformer in int8 if it predicts in that. fp32 uses only standard operators."),
    ] = "auto",
) -> None:
    """Write a classifier as one ONNX file, which branchfit-runtime runs without PyTorch."""
    if out.suffix.lower() != ".onnx" or out.is_dir():
        raise BranchFitError(f"{out} is not the name of an ONNX file: give one such as model.onnx")
    require("onnxscript", "export")
    from branchfit.inference.export.file import export_onnx, open_to_export

    loaded = open_to_export(model, precision)
    difference = export_onnx(loaded, head, out.expanduser())
    log.info(
        f"Wrote {out}. ONNX Runtime's logits were within {difference:.0e} of the model's in {loaded.compute.precision}."
    )
