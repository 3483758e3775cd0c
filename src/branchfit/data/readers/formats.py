"""Readers of single files, by their real format. Each yields cells as written."""

import logging
from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain
from pathlib import PurePath

from branchfit.data.readers.exports import FASTTEXT_LABEL, fasttext_cells, read_doc_bin
from branchfit.data.readers.json_rows import read_json, read_json_lines
from branchfit.data.readers.limits import LINES_ABOVE_HEADER, AnyPath
from branchfit.data.readers.lines import text_lines, top_lines
from branchfit.data.readers.records import ReadOptions, Record, Wanted, say_once
from branchfit.data.readers.signatures import WORKBOOKS, mail_format, real_format, refuse_text_format
from branchfit.data.readers.tables.delimited import read_delimited
from branchfit.errors import BranchFitError
from branchfit.tasks.cell import Value

Reader = Callable[[AnyPath, Wanted, ReadOptions], Iterator[Record]]

_LINE_TO_RECOGNISE = 1000


def extension(path: AnyPath | PurePath) -> str:
    return PurePath(path.name.lower().removesuffix(".gz")).suffix.lstrip(".")


def read_file(path: AnyPath, wanted: Wanted, options: ReadOptions) -> Iterator[Record]:
    named = extension(path)
    kind = options.format or real_format(path, named, wanted.text, options)
    if named in READERS and named and kind != named and not options.format:
        say_once(f"{path} is read as {kind}, which it is by its content: --format overrules that", logging.INFO)
    if kind not in READERS:
        raise BranchFitError(
            f"{path}: the format {kind!r} is unknown: save it as, or name it with data.format (--format), "
            f"one of {', '.join(filter(None, READERS))}"
        )
    return READERS[kind](path, wanted, options)


def stored_class_names(path: AnyPath, options: ReadOptions) -> dict[str, list[str]]:
    kind = options.format or extension(path)
    if kind not in ("parquet", "arrow"):
        return {}
    from branchfit.data.readers import arrow

    return arrow.stored_class_names(path, is_parquet=kind == "parquet")


def _plain(path: AnyPath, wanted: Wanted, options: ReadOptions) -> Iterator[Record]:
    """A text on each line, with fastText's labels if the first lines have any."""
    lines = text_lines(path, options)
    top = top_lines(lines, LINES_ABOVE_HEADER)
    if not options.format:
        _refuse_if_structured(path, "".join(line[:_LINE_TO_RECOGNISE] for line in top).lstrip())
    labelled = 2 * sum(bool(FASTTEXT_LABEL.search(line)) for line in top) >= max(1, sum(map(bool, map(str.strip, top))))
    text, *others = wanted.columns
    if others and not labelled:
        raise BranchFitError(
            f"{path} is plain text, which has no column {others[0]!r}: give a table or a folder per class, "
            "or name the file's real format with data.format (--format)"
        )
    for number, line in enumerate(chain(top, lines), 1):
        cells: dict[str, Value] = fasttext_cells(line, text) if labelled else {text: line.removesuffix("\n")}
        yield Record(f"{path} line {number}", cells if line.strip() else {})


def _refuse_if_structured(path: AnyPath, top: str) -> None:
    """A pipe can be read only once, so its format is not known before its lines are."""
    if kind := mail_format(top):
        raise BranchFitError(f"{path} is mail, and not a text on each line: give --format {kind}")
    refuse_text_format(path, top)


# These readers take time to import, and most files need none of them.
def _arrow(path: AnyPath, wanted: Wanted, options: ReadOptions, is_parquet: bool) -> Iterator[Record]:
    from branchfit.data.readers.arrow import read_arrow

    return read_arrow(path, is_parquet)


def _workbook(path: AnyPath, wanted: Wanted, options: ReadOptions) -> Iterator[Record]:
    from branchfit.data.readers.tables.workbook import read_workbook

    return read_workbook(path, wanted, options)


def _mail(path: AnyPath, wanted: Wanted, options: ReadOptions, is_mbox: bool) -> Iterator[Record]:
    from branchfit.data.readers import mail

    return (mail.read_mbox if is_mbox else mail.read_message)(path, wanted, options)


READERS: dict[str, Reader] = {
    **dict.fromkeys(WORKBOOKS, _workbook),
    "csv": partial(read_delimited, usual=","),
    "tsv": partial(read_delimited, usual="\t"),
    **dict.fromkeys(("jsonl", "ndjson"), lambda path, wanted, options: read_json_lines(path, wanted.text[0], options)),
    "json": lambda path, wanted, options: read_json(path, wanted.text[0], options),
    "parquet": partial(_arrow, is_parquet=True),
    "arrow": partial(_arrow, is_parquet=False),
    "spacy": lambda path, wanted, options: read_doc_bin(path, wanted.text[0]),
    "eml": partial(_mail, is_mbox=False),
    "mbox": partial(_mail, is_mbox=True),
    **dict.fromkeys(("txt", "md", "raw", "tokens", "train", "valid", "test", ""), _plain),
}


def is_table(path: PurePath) -> bool:
    """Whether it holds rows, and not one document of the class that its folder names."""
    return READERS.get(extension(path), _plain) is not _plain and extension(path) not in ("eml", "mbox")
