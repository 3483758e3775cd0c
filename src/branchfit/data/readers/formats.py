"""Readers of single files, by extension. Each yields cells as written."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import chain
from pathlib import PurePath

from branchfit.data.readers.delimited import LINES_ABOVE_HEADER, read_delimited
from branchfit.data.readers.exports import FASTTEXT_LABEL, fasttext_cells, read_doc_bin
from branchfit.data.readers.json_rows import read_json
from branchfit.data.readers.limits import AnyPath
from branchfit.data.readers.lines import text_lines, top_lines
from branchfit.data.readers.records import ReadOptions, Record
from branchfit.errors import BranchFitError
from branchfit.tasks.cell import Value

Reader = Callable[[AnyPath, Sequence[str], ReadOptions], Iterator[Record]]


def extension(path: AnyPath | PurePath) -> str:
    return PurePath(path.name.lower().removesuffix(".gz")).suffix.lstrip(".")


def read_file(path: AnyPath, wanted: Sequence[str], options: ReadOptions) -> Iterator[Record]:
    """`wanted` holds the needed columns, text first."""
    kind = options.format or extension(path)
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


def _plain(path: AnyPath, wanted: Sequence[str], options: ReadOptions) -> Iterator[Record]:
    """A text on each line, with fastText's labels if the first lines have any."""
    lines = text_lines(path, options)
    top = top_lines(lines, LINES_ABOVE_HEADER)
    labelled = 2 * sum(bool(FASTTEXT_LABEL.search(line)) for line in top) >= max(1, sum(map(bool, map(str.strip, top))))
    if len(wanted) > 1 and not labelled:
        raise BranchFitError(
            f"{path} is plain text, which has no column {wanted[1]!r}: give a table or a folder per class, "
            "or name the file's real format with data.format (--format)"
        )
    for number, line in enumerate(chain(top, lines), 1):
        cells: dict[str, Value] = fasttext_cells(line, wanted[0]) if labelled else {wanted[0]: line.removesuffix("\n")}
        yield Record(f"{path} line {number}", cells if line.strip() else {})


# pyarrow and the workbook reader take time to import, and most files need neither.
def _arrow(path: AnyPath, wanted: Sequence[str], options: ReadOptions, is_parquet: bool) -> Iterator[Record]:
    from branchfit.data.readers.arrow import read_arrow

    return read_arrow(path, is_parquet)


def _workbook(path: AnyPath, wanted: Sequence[str], options: ReadOptions) -> Iterator[Record]:
    from branchfit.data.readers.workbook import read_workbook

    return read_workbook(path, wanted, options)


READERS: dict[str, Reader] = {
    **dict.fromkeys(("xlsx", "xlsm", "xlsb", "xls", "ods"), _workbook),
    "csv": partial(read_delimited, usual=","),
    "tsv": partial(read_delimited, usual="\t"),
    **dict.fromkeys(("jsonl", "ndjson", "json"), lambda path, wanted, options: read_json(path, wanted[0], options)),
    "parquet": partial(_arrow, is_parquet=True),
    "arrow": partial(_arrow, is_parquet=False),
    "spacy": lambda path, wanted, options: read_doc_bin(path, wanted[0]),
    **dict.fromkeys(("txt", "md", "raw", "tokens", "train", "valid", "test", ""), _plain),
}


def is_table(path: PurePath) -> bool:
    return READERS.get(extension(path), _plain) is not _plain
