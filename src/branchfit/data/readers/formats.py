"""Readers of single files, by extension. Each yields cells as written."""

import gzip
import json
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import TextIO

from branchfit.data.readers.delimited import read_delimited
from branchfit.data.readers.records import Record, typed_cells
from branchfit.errors import BranchFitError

STANDARD_INPUT = Path("-")


@dataclass(frozen=True)
class ReadOptions:
    encoding: str = "utf-8"
    sheet: str | None = None
    format: str | None = None
    """Stands in for the extension."""


Reader = Callable[[Path, Sequence[str], ReadOptions], Iterator[Record]]


def extension(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix.lstrip(".")


def read_file(path: Path, wanted: Sequence[str], options: ReadOptions) -> Iterator[Record]:
    kind = options.format or extension(path)
    if kind not in READERS:
        raise BranchFitError(
            f"{path}: the format {kind!r} is unknown: save it as, or name it with data.format (--format), "
            f"one of {', '.join(filter(None, READERS))}"
        )
    return READERS[kind](path, wanted, options)


def text_lines(path: Path, options: ReadOptions) -> Iterator[str]:
    """Lines that end in "\\n", whatever the file's own line ends are."""
    try:
        with _open(path, options.encoding) as stream:
            for number, line in enumerate(stream, 1):
                if "\0" in line:
                    raise BranchFitError(
                        f"{path} line {number} holds a NUL, so the file is binary or not {options.encoding}: "
                        "save it as UTF-8 text, or name its encoding, such as utf-16, with data.encoding (--encoding)"
                    )
                yield line.removeprefix("\ufeff") if number == 1 else line
    except UnicodeError:
        raise BranchFitError(
            f"{path} is not {options.encoding} text: save it as UTF-8, or name its encoding, "
            "such as cp1252 or utf-16, with data.encoding (--encoding)"
        ) from None
    except LookupError:
        raise BranchFitError(f"the encoding {options.encoding!r} is unknown: use a name such as cp1252") from None
    except (EOFError, gzip.BadGzipFile):
        raise BranchFitError(f"{path} is not a whole gzip file: copy or download it again") from None


def _open(path: Path, encoding: str) -> TextIO:
    if path == STANDARD_INPUT:
        return open(sys.stdin.fileno(), encoding=encoding, closefd=False)
    if path.suffix.lower() == ".gz":
        return gzip.open(path, "rt", encoding=encoding)
    return path.open(encoding=encoding)


def _plain(path: Path, wanted: Sequence[str], options: ReadOptions) -> Iterator[Record]:
    if len(wanted) > 1:
        raise BranchFitError(
            f"{path} is plain text, which has no column {wanted[1]!r}: give a table or a folder per class, "
            "or name the file's real format with data.format (--format)"
        )
    for number, line in enumerate(text_lines(path, options), 1):
        yield Record(f"{path} line {number}", {wanted[0]: line.removesuffix("\n")} if line.strip() else {})


def _csv(path: Path, wanted: Sequence[str], options: ReadOptions) -> Iterator[Record]:
    return read_delimited(str(path), text_lines(path, options), wanted, usual=",")


def _tsv(path: Path, wanted: Sequence[str], options: ReadOptions) -> Iterator[Record]:
    return read_delimited(str(path), text_lines(path, options), wanted, usual="\t")


def _json(path: Path, wanted: Sequence[str], options: ReadOptions) -> Iterator[Record]:
    """One object a line, or one array of them."""
    lines = text_lines(path, options)
    first = True
    for number, line in enumerate(lines, 1):
        if not line.strip():
            yield Record(f"{path} line {number}", {})
        elif first and line.lstrip().startswith("["):
            for index, item in enumerate(_parse_json("".join(chain([line], lines)), path, number), 1):
                yield _json_record(item, f"{path} item {index}", wanted)
        else:
            first = False
            yield _json_record(_parse_json(line.rstrip(), path, number), f"{path} line {number}", wanted)


def _parse_json(text: str, path: Path, first_line: int) -> list[object]:
    try:
        # Numbers stay as written, so that the labels 1.10 and 1.1 stay apart.
        parsed: list[object] = json.loads(text, parse_float=str, parse_int=str, parse_constant=lambda _: None)
    except json.JSONDecodeError as error:
        raise BranchFitError(
            f"{path} line {first_line + error.lineno - 1} is not valid JSON ({error.msg}): "
            "write one object on each line, or one array of objects"
        ) from None
    return parsed


def _json_record(item: object, place: str, wanted: Sequence[str]) -> Record:
    if isinstance(item, str):
        return Record(place, {wanted[0]: item})
    if not isinstance(item, dict):
        raise BranchFitError(f'{place} is not an object: write each row as {{"{wanted[0]}": "..."}}')
    return Record(place, typed_cells(item), sparse=True)


def _parquet(path: Path, wanted: Sequence[str], options: ReadOptions) -> Iterator[Record]:
    import pyarrow
    from pyarrow import parquet

    try:
        with path.open("rb") as stream:
            batches = parquet.ParquetFile(stream, buffer_size=1 << 20, pre_buffer=False).iter_batches(batch_size=1024)
            for number, row in enumerate((row for batch in batches for row in batch.to_pylist()), 1):
                yield Record(f"{path} row {number}", typed_cells(row))
    except pyarrow.ArrowException:
        raise BranchFitError(f"{path} is not a whole Parquet file: export or copy it again") from None


def _workbook(path: Path, wanted: Sequence[str], options: ReadOptions) -> Iterator[Record]:
    from branchfit.data.readers.workbook import read_workbook

    return read_workbook(path, wanted, options.sheet)


READERS: dict[str, Reader] = {
    **dict.fromkeys(("xlsx", "xlsm", "xlsb", "xls", "ods"), _workbook),
    "csv": _csv,
    "tsv": _tsv,
    "jsonl": _json,
    "ndjson": _json,
    "json": _json,
    "parquet": _parquet,
    "txt": _plain,
    "md": _plain,
    "raw": _plain,
    "tokens": _plain,
    "": _plain,
}


def is_table(path: Path) -> bool:
    return READERS.get(extension(path), _plain) is not _plain
