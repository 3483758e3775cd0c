"""JSON files: one object a line or one array of them, which are streamed, or one object that holds the rows."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain, count, islice
from typing import Any

from branchfit.data.readers.cells import find_cell
from branchfit.data.readers.exports import json_record
from branchfit.data.readers.limits import MAX_ROW_BYTES, AnyPath, row_too_long, size_in_bytes
from branchfit.data.readers.lines import PIECE_CHARACTERS, take_bytes, text_pieces, whole_lines
from branchfit.data.readers.records import ReadOptions, Record
from branchfit.errors import BranchFitError, listing
from branchfit.tasks.cell import Value, parse_json

# Of one object that is spread over lines. More is a file of rows whose first is broken.
_MOST_OBJECT_LINES = 100_000
# An error further than this from the end of what has been read is not mended by reading on, but for an open string.
_LONGEST_TOKEN = len(r"\ud83c\udfac")
# The first line of an object that is spread over lines. A whole row may also end in a stray comma.
_OBJECT_GOES_ON = re.compile(r"\{(?:.*[\[{]|.*[^}],)?")
_SPACE = re.compile(r"[ \t\n\r]*")
# It only finds where a value ends. Python refuses to convert a very long integer.
_SCANNER = json.JSONDecoder(parse_int=str)


def read_json(path: AnyPath, text: str, options: ReadOptions) -> Iterator[Record]:
    """As `read_json_lines`, but a lone object may be the envelope of the rows, as in an API's answer."""
    records = read_json_lines(path, text, options)
    top = list(islice((record for record in records if record.cells), 2))
    if len(top) == 1 and (items := _enclosed(top[0], text)):
        yield from (json_record(item, f"{path} item {index}", text) for index, item in enumerate(items, 1))
        return
    yield from chain(top, records)


def _enclosed(envelope: Record, text: str) -> list[Value]:
    """Its rows, or none if it is a row itself."""
    column = find_cell(envelope, text)
    if isinstance(column, str):
        return []
    cells = envelope.cells
    if text in cells:
        # A data frame, column by column.
        columns = {name: dict(enumerate(cell)) if isinstance(cell, list) else cell for name, cell in cells.items()}
        keyed: dict[str, Any] = {name: cell for name, cell in columns.items() if isinstance(cell, dict)}
        return [{name: cell.get(key, "") for name, cell in keyed.items()} for key in keyed[text]]
    if isinstance(names := cells.get("columns"), list) and text in names:
        # A data frame, with its columns' names apart from its rows.
        rows = (row for row in cells.get("data", ()) if isinstance(row, list))
        return [dict(zip(map(str, names), row, strict=False)) for row in rows]
    if all(_has(item, text) for item in cells.values()):
        # Each row stands under its id.
        return list(cells.values())
    lists = dict(_lists(cells))
    for path, items in lists.items():
        if text == path or text.startswith(f"{path}."):
            return [{path: item} for item in items]
    tables = {path: items for path, items in lists.items() if isinstance(items[0], dict)}
    with_text = [path for path, items in tables.items() if any(_has(item, text) for item in items)]
    if with_text[1:]:
        raise BranchFitError(
            f"the rows of {envelope.place} may be in {listing(with_text)}: "
            f"name the columns in full, as with --text {with_text[0]}.{text}"
        )
    # With no text in any, the longest gives the message that lists its columns.
    return tables[with_text[0]] if with_text else max(tables.values(), key=len, default=[])


def _lists(cells: dict[str, Value], prefix: str = "") -> Iterator[tuple[str, list[Value]]]:
    """Those that are in no other list, by their dotted names. A search engine's rows are in `hits.hits`."""
    for name, cell in cells.items():
        if isinstance(cell, dict):
            yield from _lists(cell, f"{prefix}{name}.")
        elif isinstance(cell, list) and cell:
            yield prefix + name, cell


def _has(item: Value, text: str) -> bool:
    return isinstance(item, dict) and find_cell(json_record(item, "an item", text), text) is not None


def read_json_lines(path: AnyPath, text: str, options: ReadOptions) -> Iterator[Record]:
    """`text` names the column of a bare text."""
    pieces = text_pieces(path, options)
    first_line = 1
    while (opening := next(pieces, "")).isspace() and opening.endswith("\n"):
        yield Record(f"{path} line {first_line}", {})
        first_line += 1
    if opening.lstrip().startswith("["):
        for index, item in enumerate(_array_items(path, opening.lstrip()[1:], pieces, first_line), 1):
            yield json_record(item, f"{path} item {index}", text)
        return
    if opening.endswith("\n") and _OBJECT_GOES_ON.fullmatch(opening.strip()):
        opening += "".join(take_bytes(islice(pieces, _MOST_OBJECT_LINES), MAX_ROW_BYTES))
    lines = whole_lines(path, chain([opening], pieces), first_line) if opening else ()
    for number, line in enumerate(lines, first_line):
        place = f"{path} line {number}"
        yield json_record(_parsed(line.rstrip(), path, number), place, text) if line.strip() else Record(place, {})


def _array_items(path: AnyPath, unread: str, pieces: Iterator[str], line: int) -> Iterator[Value]:
    """`unread` follows the array's opening bracket, on that `line` of the file."""
    start = 0
    for index in count(1):
        while True:
            try:
                end = _item_end(unread, start, may_be_absent=index == 1)
                break
            except RecursionError:
                raise _nested_too_deeply(path, line) from None
            except json.JSONDecodeError as error:
                is_cut_off = error.pos >= len(unread) - _LONGEST_TOKEN or error.msg.startswith("Unterminated")
                invalid = _invalid(path, line + unread.count("\n", start, error.pos), error.msg)
            if not is_cut_off:
                raise invalid
            unread = unread[start:]
            start = 0
            size = size_in_bytes(unread)
            if size > MAX_ROW_BYTES:
                raise row_too_long(f"{path} item {index}")
            # Doubling keeps the time to scan a long item again and again in proportion to its length.
            more = take_bytes(pieces, min(max(size, PIECE_CHARACTERS), MAX_ROW_BYTES - size))
            if not more:
                raise invalid
            unread = "".join([unread, *more])
        item = unread[start:end]
        if item.strip():
            yield _parsed(item, path, line)
        line += item.count("\n")
        start = end + 1
        if unread[end] == "]":
            return _refuse_more_data(path, chain([unread[start:]], pieces), line)


def _item_end(text: str, start: int, may_be_absent: bool) -> int:
    """The place of the comma or the bracket that follows the item."""
    end = _after_space(text, start)
    if not (may_be_absent and text.startswith("]", end)):
        end = _after_space(text, _SCANNER.raw_decode(text, end)[1])
    if not text.startswith((",", "]"), end):
        raise json.JSONDecodeError("Expecting ',' delimiter", text, end)
    return end


def _after_space(text: str, start: int) -> int:
    space = _SPACE.match(text, start)
    assert space is not None
    return space.end()


def _refuse_more_data(path: AnyPath, pieces: Iterator[str], line: int) -> None:
    for piece in pieces:
        end = _after_space(piece, 0)
        line += piece.count("\n", 0, end)
        if end < len(piece):
            raise _invalid(path, line, "Extra data")


def _parsed(text: str, path: AnyPath, first_line: int) -> Value:
    try:
        with suppress(RecursionError):
            return parse_json(text)
    except json.JSONDecodeError as error:
        raise _invalid(path, first_line + error.lineno - 1, error.msg) from None
    raise _nested_too_deeply(path, first_line)


def _invalid(path: AnyPath, line: int, reason: str) -> BranchFitError:
    return BranchFitError(
        f"{path} line {line} is not valid JSON ({reason}): write one object on each line, or one array of objects"
    )


def _nested_too_deeply(path: AnyPath, line: int) -> BranchFitError:
    return BranchFitError(f"{path} line {line} is nested too deeply: write one flat object for each row")
