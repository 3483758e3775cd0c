"""Predictions as JSON lines or CSV, written as they come."""

import csv
import io
import json
import re
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO

from branchfit.console import log
from branchfit.files import atomic

if TYPE_CHECKING:
    from branchfit.data.readers.rows import Row

Predicted = Iterable[tuple["Row", dict[str, Any]]]

_FORMULA = re.compile(r"[\t\r]|\s*[=+\-@＝＋－＠]")
_NUMBER = re.compile(r"[+-]?\d*[.,]?\d+([eE][+-]?\d+)?")


@contextmanager
def opened(path: Path | None) -> Iterator[BinaryIO]:
    """A file appears whole or not at all."""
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


def json_line(value: object) -> bytes:
    """UTF-8, whatever the console's code page is. JSON lets the C1 controls through, and terminals obey them."""
    line = re.sub("[\x7f-\x9f]", lambda found: f"\\u{ord(found[0]):04x}", json.dumps(value, ensure_ascii=False))
    return line.encode(errors="backslashreplace") + b"\n"


def write_jsonl(stream: BinaryIO, predicted: Predicted, with_input: bool) -> None:
    for row, prediction in predicted:
        stream.write(json_line({"input": row.record.cells, **prediction} if with_input else prediction))


def write_csv(stream: BinaryIO, predicted: Predicted, separator: str) -> None:
    """The first row's own columns, then the prediction's."""
    text = io.TextIOWrapper(stream, "utf-8", errors="replace", newline="")
    # Every text is quoted, so that a spreadsheet that splits on another separator finds no formula inside one.
    writer = csv.writer(text, delimiter=separator, quoting=csv.QUOTE_NONNUMERIC)
    columns: list[str] = []
    known: set[str] = set()
    try:
        for row, prediction in predicted:
            cells, added = row.record.cells, dict(_flattened(prediction))
            if not columns:
                columns, known = list(cells), set(cells)
                writer.writerow(map(_inert, [*columns, *(_unused(name, known) for name in added)]))
            for column in cells.keys() - known:
                log.warning(f"{row.record.place} adds the column {column!r}, which CSV leaves out: write JSON lines")
                known.add(column)
            writer.writerow(map(_inert, [*(cells.get(column, "") for column in columns), *added.values()]))
    finally:
        text.detach()


def _flattened(prediction: Mapping[str, Any], head: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in prediction.items():
        if key == "heads":
            for name, own in value.items():
                yield from _flattened(own, f"{name}/")
        elif key == "probabilities":
            yield from ((f"{head}probability_{label}", probability) for label, probability in value.items())
        else:
            yield f"{head}predicted_{key}", value


def _unused(name: str, taken: set[str]) -> str:
    return _unused(f"{name}_new", taken) if name in taken else name


def _inert(cell: object) -> object:
    """A spreadsheet runs a cell that starts like a formula, unless an apostrophe comes first."""
    if isinstance(cell, list):
        cell = json.dumps(cell, ensure_ascii=False)
    return f"'{cell}" if isinstance(cell, str) and _FORMULA.match(cell) and not _NUMBER.fullmatch(cell) else cell
