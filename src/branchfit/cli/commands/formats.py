"""`branchfit export` and `branchfit import-fastai`, which convert a model."""

from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option

from branchfit.cli import options
from branchfit.cli.imports import quick_imports
from branchfit.console import log
from branchfit.errors import BranchFitError
from branchfit.extras import require


def export(
    model: options.ModelFolder,
    out: Annotated[Path, Argument(metavar="OUT.onnx", help="The file to write.")],
    head: options.OneHead = None,
    precision: Annotated[
        Literal["auto", "fp32"],
        Option(help="auto keeps a transformer in int8 if it predicts in that. fp32 uses only standard operators."),
    ] = "auto",
) -> None:
    """Write a classifier as one ONNX file, which branchfit-runtime runs without PyTorch."""
    if out.suffix.lower() != ".onnx" or out.is_dir():
        raise BranchFitError(f"{out} is not the name of an ONNX file: give one such as model.onnx")
    with quick_imports():
        require("onnxscript", "export")
        from branchfit.inference.export.file import export_onnx, open_to_export

    loaded = open_to_export(model, precision)
    difference = export_onnx(loaded, head, out.expanduser())
    log.info(
        f"Wrote {out}. ONNX Runtime's logits were within {difference:.0e} of the model's in {loaded.compute.precision}."
    )


def import_fastai(
    source: Annotated[Path, Argument(metavar="SOURCE", help="fastai's .pth file, or the folder that has it.")],
    out: Annotated[Path, Argument(metavar="OUT", help="A new folder, to use as pretrained=.")],
    vocab: Annotated[Path | None, Option(help="The pickled list of tokens; by default, beside the weights.")] = None,
    spm: Annotated[Path | None, Option(help="The SentencePiece model; by default, near the weights.")] = None,
    direction: Annotated[
        Literal["forward", "backward"] | None,
        Option(help="By default, backward if the name of the file or its folder says bwd or backward."),
    ] = None,
    rules: Annotated[
        Literal["v1", "v2"] | None, Option(help="Which fastai's text rules; by default, the vocabulary tells.")
    ] = None,
    language: Annotated[str, Option(metavar="CODE", help="spaCy's language, for a vocabulary of words.")] = "en",
) -> None:
    """Turn a fastai language model or encoder into a folder for pretrained=."""
    from branchfit.store.fastai.convert import import_model

    vocab, spm = (path.expanduser() if path else None for path in (vocab, spm))
    import_model(source.expanduser(), out.expanduser(), vocab, spm, direction, rules, language)
