"""Several annotators, by one rule for every tool.

Agreement is a label, a disagreement is skipped and counted, and drafts and discarded answers do not count.
`one_row_a_text` gathers the answers that an export spreads over rows, and `agreed_cells` applies the rule.
"""

import logging
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain, islice
from typing import Any

from branchfit.data.readers.cells import find_cell, unpacked
from branchfit.data.readers.records import Record, Wanted, column_key, say_once
from branchfit.errors import BranchFitError
from branchfit.tasks.cell import Value, as_json, is_blank, label_key, labels_in, reader_key

DISAGREE = "whose annotations disagree"
NO_ANNOTATION = "with no annotation"
_NOT_SUBMITTED = "with only drafts or discarded answers"
_PENDING = "that are pending, so that their answers may be drafts,"

_ROWS_TO_KNOW_THE_TOOL = 20
_VERDICTS = ("accept", "reject", "ignore")
_PRODIGY_IDS = ("_input_hash", "_annotator_id", "_session_id")


class Rejected(str):
    """The class "not spam", of a text for which the only label on offer, "spam", was turned down."""

    @property
    def label(self) -> str:
        return self.removeprefix("not ")


class Accepted(list[Value]):
    """Labels that were each accepted by themselves. Several are a disagreement where a text has one label."""


def one_row_a_text(
    records: Iterator[Record], wanted: Wanted, name: str, first_of_next_file: Callable[[], Record | None]
) -> Iterator[Record]:
    """The records of a source. Only an export that may give a text several rows is held in memory."""
    top: list[Record] = []
    for record in records:
        # Blank rows are only counted, so they need not keep their place.
        if not record.cells:
            yield record
            continue
        top = [record, *islice(records, _ROWS_TO_KNOW_THE_TOOL if _may_be_prodigy(record) else 0)]
        break
    records = chain(top, records)
    if not top:
        return
    if _annotation_id(top[0]) is not None and find_cell(top[0], "annotator") is not None:
        yield from _merged(records, name, lambda record: _identity(record, "id", wanted), _label_studio)
    elif _is_prodigy(top) and "answer" not in wanted.others:
        yield from _prodigy(list(records), name, wanted)
    elif _is_doccano(top[0], first_of_next_file, wanted):
        yield from _merged(records, name, lambda record: _identity(record, "id", wanted), _doccano)
    else:
        yield from records


def agreed_cells(record: Record, columns: Sequence[str]) -> tuple[list[Value | None], str]:
    """The cell that all annotators gave in each column, and why the row's labels do not count, if they do not."""
    cells = []
    unusable = record.unusable
    for column in columns:
        answers, why_none = _answers(record, column)
        if answers[1:] and len(set(map(_meaning, answers))) > 1:
            unusable = unusable or DISAGREE
        unusable = unusable or why_none
        cells.append(answers[0] if answers else "")
    return cells, unusable


def _answers(record: Record, column: str) -> tuple[Sequence[Value | None], str]:
    """Each annotator's cell, and the reason if none of them counts."""
    answers = [find_cell(record._replace(cells=cells), column) for cells in record.answers]
    if any(answer is not None for answer in answers):
        return ["" if answer is None else answer for answer in answers], ""
    cell = find_cell(record, column)
    responses = _argilla_responses(record, column, cell)
    if responses is None:
        return [cell], ""
    counted = [answer for answer, status in responses if status not in ("draft", "discarded")]
    if counted and record.cells.get("status") == "pending" and not any(status for _, status in responses):
        return [], _PENDING
    return counted, _NOT_SUBMITTED if responses and not counted else ""


def _argilla_responses(record: Record, column: str, cell: Value | None) -> list[tuple[Value, Value]] | None:
    """Each one's value and status, which `to_json` leaves out. None for a cell that holds no responses."""
    if column.endswith(".value") and isinstance(cell, list):
        cell = find_cell(record, column.removesuffix(".value"))
    items: Any = unpacked(cell or [])
    if column.endswith(".responses") and column in record.cells and isinstance(items, list):
        statuses = unpacked(find_cell(record, f"{column}.status") or [])
        return list(zip(items, chain(statuses, [""] * len(items)), strict=False))
    if cell == [] and column.casefold().startswith("responses."):
        return []
    if items and isinstance(items, list) and all(map(_is_response, items)):
        return [(item["value"], item.get("status", "")) for item in items]
    return None


def _is_response(item: Value) -> bool:
    return isinstance(item, dict) and {"value", "user_id"} <= item.keys()


def _meaning(answer: Value | None) -> object:
    """Two people may tick the same choices in another order."""
    try:
        labels = labels_in(answer or "")
    except BranchFitError:
        return as_json(answer or "")
    return frozenset(filter(None, map(label_key, [labels] if isinstance(labels, str) else labels)))


def _identity(record: Record, id_column: str, wanted: Wanted) -> str:
    """With the text, since two projects may use one id."""
    return "\0".join(reader_key(str(find_cell(record, column) or "")) for column in (id_column, *wanted.text))


def _merged(
    records: Iterable[Record], name: str, identity: Callable[[Record], str], merge: Callable[[list[Record]], Record]
) -> Iterator[Record]:
    by_text: dict[str, list[Record]] = defaultdict(list)
    for record in records:
        if record.cells:
            by_text[identity(record)].append(record)
        else:
            yield record
    rows = sum(map(len, by_text.values()))
    if rows > len(by_text):
        say_once(f"{name} has a row for each answer, so its {rows:,} rows are {len(by_text):,} texts", logging.INFO)
    yield from map(merge, by_text.values())


def _shown(rows: Sequence[Record]) -> Record:
    """The first row, with what only the others have filled in."""
    cells = dict(rows[0].cells)
    for row in rows[1:]:
        cells |= {column: cell for column, cell in row.cells.items() if not cells.get(column)}
    return rows[0]._replace(cells=cells)


def _annotation_id(record: Record) -> Value | None:
    names = (name for name in record.cells if column_key(name).replace(" ", "_") == "annotation_id")
    return next((record.cells[name] for name in names), None)


def _label_studio(rows: list[Record]) -> Record:
    """Its CSV and JSON-MIN have a row for each annotation, and one with no id for a task that has none."""
    made = [row for row in rows if not is_blank(_annotation_id(row) or "")]
    return _shown(made or rows)._replace(answers=tuple(row.cells for row in made))


def _is_doccano(first: Record, first_of_next_file: Callable[[], Record | None], wanted: Wanted) -> bool:
    """Whether there is a file for each member of a project. They all start with the same text."""
    if not {"id", "label"} <= first.cells.keys() or (other := first_of_next_file()) is None:
        return False
    return "Comments" in first.cells or _identity(other, "id", wanted) == _identity(first, "id", wanted)


def _doccano(rows: list[Record]) -> Record:
    """A member's file also lists the texts that the member never saw, with no label."""
    made = [row for row in rows if row.cells.get("label") and not is_blank(row.cells["label"])]
    if not made:
        return rows[0]._replace(cells=rows[0].cells | {"label": ""})
    return made[0]._replace(answers=tuple(row.cells for row in made))


def _verdict(record: Record) -> str:
    return str(record.cells.get("answer", "")).strip().casefold()


def _may_be_prodigy(record: Record) -> bool:
    return record.sparse or "answer" in record.cells


def _is_prodigy(top: Sequence[Record]) -> bool:
    """Another file's column `answer` holds other things."""
    given = list(filter(None, map(_verdict, top)))
    return 2 * sum(verdict in _VERDICTS for verdict in given) > len(given)


def _prodigy(records: list[Record], name: str, wanted: Wanted) -> Iterator[Record]:
    for record in records if wanted.others else ():
        if _verdict(record) not in ("", *_VERDICTS):
            raise BranchFitError(
                f"{record.place} has the answer {_verdict(record)[:40]!r}, where other rows accept, reject or ignore "
                "their label: write one of those, or rename that column"
            )
    judged = (record for record in records if record.cells and _verdict(record) != "ignore")
    spellings = Counter((_offered(record), str(record.cells.get("label"))) for record in judged)
    offered = dict(spelling for spelling, _ in reversed(spellings.most_common()))

    def identity(record: Record) -> str:
        has_ids = any(column in record.cells for column in _PRODIGY_IDS)
        return _identity(record, "_input_hash", wanted) if has_ids else record.place

    return _merged(records, name, identity, lambda rows: _prodigy_row(rows, offered))


def _choices(record: Record) -> list[Value] | None:
    """What was ticked. Any `label` beside it came in with the text."""
    choices = unpacked(record.cells.get("accept", ""))
    return choices if isinstance(choices, list) else None


def _offered(record: Record) -> str | None:
    """The one label that a binary question asked about, as its `label_key`."""
    label = record.cells.get("label")
    return label_key(label) if _choices(record) is None and isinstance(label, str) and label.strip() else None


def _prodigy_row(rows: list[Record], offered: dict[str | None, str]) -> Record:
    """`offered` has the commonest spelling of each label that the whole file asked about."""
    record = _shown(rows)
    judged = [row for row in rows if _verdict(row) != "ignore"]
    accepted = [row for row in judged if _verdict(row) != "reject"]
    answers: list[dict[str, Value]] = [
        row.cells if (choices := _choices(row)) is None else row.cells | {"label": choices}
        for row in accepted
        if not _offered(row)
    ]
    yes = dict.fromkeys(filter(None, map(_offered, accepted)))
    no = {label for row in judged if _verdict(row) == "reject" and (label := _offered(row))}
    if not no.isdisjoint(yes):
        return record._replace(unusable=DISAGREE)
    if yes:
        labels = Accepted(offered[key] for key in yes)
        answers.append({"label": labels if labels[1:] else labels[0]})
    elif no and no == offered.keys() and not answers:
        answers.append({"label": Rejected(f"not {offered[min(no)]}") if len(no) == 1 else []})
    if not answers:
        return record._replace(unusable=f"with the answer {_verdict((judged or rows)[0])!r}")
    if "label" in answers[0] and not record.cells.get("label"):
        record = record._replace(cells=record.cells | {"label": answers[0]["label"]})
    return record._replace(answers=tuple(answers))
