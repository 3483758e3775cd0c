"""`branchfit explain`."""

import os
import sys
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from branchfit.cli import options
from branchfit.cli.imports import quick_imports
from branchfit.cli.output import opened, print_json, refuse_to_overwrite
from branchfit.errors import BranchFitError


def explain(
    model: options.ModelFolder,
    texts: Annotated[
        list[str], Argument(metavar="TEXT...", help="The text, or - for standard input. One for each text column.")
    ],
    as_json: Annotated[bool, Option("--json", help="Print every number, as JSON.")] = False,
    html: Annotated[Path | None, Option(metavar="OUT", help="Write a page that needs no other file.")] = None,
    head: Annotated[str | None, Option(metavar="NAME", help="The head, if the model has several.")] = None,
    label: Annotated[
        list[str] | None,
        Option(metavar="NAME", help="A class to show, not the predicted one. Can be repeated."),
    ] = None,
    machine: options.Machine = options.GROUP,
) -> None:
    """Show why TEXT gets its prediction."""
    if as_json and html:
        raise BranchFitError("--json prints numbers and no page: leave out --html, or --json")
    if html:
        refuse_to_overwrite(html, "--html", lambda status: "-" in texts and os.path.samestat(status, os.fstat(0)))

    from rich.console import Console

    with quick_imports():
        from branchfit.inference.model import only_head
        from branchfit.inference.page.terminal import print_explanation
        from branchfit.runtime.texts import checked_text

    loaded = machine.open(model)
    heads = loaded.load_heads([] if head is None else [head])
    name = only_head(heads, "--head NAME")
    fields = heads[name].description.text
    if len(texts) != len(fields):
        wanted = f"one for each of {', '.join(map(repr, fields))}, in that order" if fields[1:] else "it in quotes"
        raise BranchFitError(f"{len(texts)} given as TEXT, and the model reads {len(fields)}: give {wanted}")
    document = tuple(checked_text(_standard_input() if text == "-" else text, "the text") for text in texts)
    [explanation] = loaded.explain([document], heads, [label or []])[name]
    shown = label[0] if label else None
    if as_json:
        print_json(explanation.to_dict())
    elif html:
        page = explanation.to_html(shown)
        with opened(html) as stream:
            stream.write(page.encode())
    else:
        # A console with a legacy code page gets escapes for what it cannot show.
        sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
        print_explanation(explanation, shown, Console(highlight=False))


def _standard_input() -> str:
    from branchfit.runtime.texts import MAX_TEXT_CHARACTERS

    not_utf8 = BranchFitError("standard input is not UTF-8: convert it, with iconv for example")
    with open(sys.stdin.fileno(), encoding="utf-8-sig", newline="", closefd=False) as stream:
        try:
            text = stream.read(MAX_TEXT_CHARACTERS + 3)
        except UnicodeDecodeError:
            raise not_utf8 from None
    # As in UTF-16 without its byte-order mark.
    if "\0" in text:
        raise not_utf8
    # The last line break belongs to the file, and to the model it would be one more token.
    return text.removesuffix("\n").removesuffix("\r")
