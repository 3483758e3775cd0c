"""`branchfit import-fastai`."""

from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option, Typer

commands = Typer()


@commands.command()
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
