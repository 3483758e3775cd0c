"""The shapes in which labelling tools and other libraries export a row."""

import re
import zlib
from collections.abc import Iterator
from typing import Any

from branchfit.data.readers.limits import AnyPath, check_zlib_stream, open_binary
from branchfit.data.readers.records import Record, typed_cells
from branchfit.errors import BranchFitError
from branchfit.extras import require
from branchfit.tasks.cell import Value, as_json, as_value

FASTTEXT_LABEL = re.compile(r"(?<!\S)__label__(\S+)\s*")


def json_record(item: Value, place: str, text: str) -> Record:
    """`text` names the column of a bare text."""
    match item:
        case str():
            return Record(place, {text: item})
        case [str(own), {"cats": cats}]:  # spaCy's pairs
            return Record(place, {text: own, "cats": cats})
        case {"data": dict(data), "annotations": list(annotations)} if isinstance(item, dict):
            cells, unusable = _label_studio(annotations)
            return Record(place, data | cells | item, sparse=True, unusable=unusable)
        case {"answer": str(), "accept": list(chosen)} if isinstance(item, dict):  # Prodigy's multiple choice
            return Record(place, item | {"label": item.get("label", chosen)}, sparse=True)
        case dict():
            return Record(place, typed_cells(item), sparse=True)
    raise BranchFitError(f'{place} is not an object: write each row as {{"{text}": "..."}}')


def _label_studio(annotations: list[Any]) -> tuple[dict[str, Value], str]:
    """A column for each control of the labelling form, and why they do not count, if they do not."""
    made = [own for own in annotations if isinstance(own, dict) and own.get("was_cancelled") != "true"]
    answers = [
        {
            str(result["from_name"]): _in_order(result["value"])
            for result in own.get("result") or ()
            if isinstance(result, dict) and {"from_name", "value"} <= result.keys()
        }
        for own in [own for own in made if own.get("ground_truth") == "true"] or made
    ]
    if not answers:
        return {}, "with no annotation"
    return answers[0], "whose annotations disagree" if any(own != answers[0] for own in answers) else ""


def _in_order(answer: Value) -> Value:
    """Two people may tick the same choices in another order."""
    if isinstance(answer, dict):
        return {kind: sorted(own, key=as_json) if isinstance(own, list) else own for kind, own in answer.items()}
    return answer


def fasttext_cells(line: str, text: str) -> dict[str, Value]:
    return {text: FASTTEXT_LABEL.sub("", line).strip(), "label": list(FASTTEXT_LABEL.findall(line)) or ""}


def fasttext_cell(cell: Value) -> Value:
    """The labels, if the cell holds nothing else."""
    if isinstance(cell, str) and (labels := FASTTEXT_LABEL.findall(cell)) and not FASTTEXT_LABEL.sub("", cell).strip():
        return labels
    return cell


def read_doc_bin(path: AnyPath, text: str) -> Iterator[Record]:
    """spaCy's training format."""
    damaged = BranchFitError(f"{path} is not a whole .spacy file: export or copy it again")
    with open_binary(path) as stream:
        packed = stream.read()
    try:
        check_zlib_stream(path, packed)
    except zlib.error:
        raise damaged from None
    require("spacy", "spacy")
    from spacy.tokens import DocBin
    from spacy.vocab import Vocab

    try:
        documents = DocBin().from_bytes(packed)
    except (ValueError, KeyError, zlib.error):
        raise damaged from None
    for number, document in enumerate(documents.get_docs(Vocab()), 1):
        cells = {text: document.text, "cats": as_value(document.cats)}
        yield Record(f"{path} document {number}", cells, unusable="" if document.cats else "with no annotation")
