"""A project's labels as files: the user's table with labels and guesses, and what `branchfit fit` is given."""

import json
import random
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import yaml

from branchfit.data.labelled import MODEL_LABELLED, ORIGIN
from branchfit.data.readers.records import column_key
from branchfit.data.readers.rows import Rows
from branchfit.data.spreadsheet import SpreadsheetWriter
from branchfit.errors import BranchFitError
from branchfit.files import atomic, write_text
from branchfit.fitting.class_shares import are_enough
from branchfit.labelling.labels import classes_in
from branchfit.labelling.loop import Loop, Snapshot
from branchfit.labelling.pool import TextFile, text_key
from branchfit.tasks.cell import Cell

_GUESSED_AT_ONCE = 5000
_MOST_UNLABELLED = 10_000


class Contents(NamedTuple):
    """What an export holds of a project."""

    classes: dict[str, str]
    cells: dict[str, Cell]
    """By key, in the order of the lines of `labels.jsonl`."""


class Export:
    def __init__(self, loop: Loop, file: TextFile) -> None:
        self._loop = loop
        self._file = file
        self._folder = loop.project.folder
        self.rows = self._folder / "labels.jsonl"
        self.unlabelled = self._folder / "unlabelled.jsonl"
        self.classes = self._folder / "classes.yaml"
        self._fingerprint = self._folder / ".exported-from"
        self.column = "label" if file.label[1:] else file.label[0]

    @property
    def table(self) -> Path | None:
        """The one that was written last."""
        tables = filter(Path.is_file, map(self._table_path, ",\t"))
        return max(tables, key=lambda path: path.stat().st_mtime_ns, default=None)

    def _table_path(self, separator: str) -> Path:
        return self._folder / ("labelled.tsv" if separator == "\t" else "labelled.csv")

    def contents_of(self, snapshot: Snapshot) -> Contents:
        keys = self._loop.pool.keys
        return Contents(snapshot.classes, {keys[row]: cell for row, cell in self._cells(snapshot).items()})

    def _cells(self, snapshot: Snapshot) -> dict[int, Cell]:
        """People's labels, and then any teacher's answers for other rows."""
        return {row: label.cell for row, label in snapshot.labels.items()} | self._loop.taught(snapshot)

    def _marks(self, row: int, snapshot: Snapshot) -> dict[str, str]:
        origin = snapshot.labels[row].origin if row in snapshot.labels else MODEL_LABELLED
        return {ORIGIN: origin} if self._loop.teacher else {}

    def read(self) -> Contents | None:
        """None if the files are missing, or have been edited out of shape."""
        with suppress(OSError, ValueError, LookupError, TypeError, AttributeError, yaml.YAMLError):
            rows = map(json.loads, self.rows.read_bytes().splitlines())
            cells = {text_key(tuple(row[name] for name in self._file.text)): row[self.column] for row in rows}
            return Contents(yaml.safe_load(self.classes.read_bytes()), cells)
        return None

    def file_has_changed(self) -> bool:
        """Whether the user's file is known to differ from the one that the table was made of."""
        with suppress(OSError, BranchFitError):
            return self._fingerprint.read_bytes() != self._file.source().fingerprint.encode()
        return False

    def write(self, snapshot: Snapshot) -> None:
        # First, so that a failure here cannot leave an old table beside files that pass for the latest.
        self._write_table(snapshot)
        # Apart from the table, where a spreadsheet needs some texts escaped.
        rows = (
            self._marks(row, snapshot)
            | dict(zip(self._file.text, self._loop.pool.documents[row], strict=True))
            | {self.column: cell}
            for row, cell in self._cells(snapshot).items()
        )
        write_text(self.rows, "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows))
        write_text(self.classes, yaml.safe_dump(snapshot.classes, allow_unicode=True, sort_keys=False))

    def write_unlabelled(self, snapshot: Snapshot) -> bool:
        """A random sample of the texts with no label, for the model to learn from. False if they are too few."""
        documents = self._loop.pool.documents
        labelled = self._cells(snapshot)
        rows = [row for row in range(len(documents)) if row not in labelled]
        if not are_enough(len(rows), len(labelled)):
            return False
        sample = random.Random(0).sample(rows, min(len(rows), _MOST_UNLABELLED))
        texts = (dict(zip(self._file.text, documents[row], strict=True)) for row in sample)
        write_text(self.unlabelled, "".join(json.dumps(text, ensure_ascii=False) + "\n" for text in texts))
        return True

    def _write_table(self, snapshot: Snapshot) -> None:
        """With the separator of the user's file. A row with no label has a blank, and one with no class has `[]`."""
        guesses = dict(self._guesses(snapshot))
        taught = self._loop.taught(snapshot)
        replaced = {*map(column_key, self._file.label), ORIGIN}
        source = self._file.source()
        rows = Rows(source, self._file.text)
        separator = next(iter(rows)).record.separator
        with (
            atomic(self._table_path(separator)) as scratch,
            scratch.open("wb") as stream,
            SpreadsheetWriter(stream, separator, for_excel=True) as writer,
        ):
            for row in rows:
                place = self._loop.pool.places.get(text_key(row.document), -1)
                label = snapshot.labels[place].cell if place in snapshot.labels else ""
                guess, probability = guesses.get(place, ("", ""))
                cells = {name: cell for name, cell in row.record.cells.items() if column_key(name) not in replaced}
                origin = snapshot.labels[place].origin if place in snapshot.labels else ""
                # The file may itself be an export, which knows how its rows were picked.
                picked = (origin == "file" and row.record.cells.get(ORIGIN)) or origin
                added = {self.column: label, "guess": guess, "guess_probability": probability, ORIGIN: picked}
                if self._loop.teacher:
                    added["teacher_answer"] = taught.get(place, "")
                writer.write(row.record._replace(cells=cells), added)
        write_text(self._fingerprint, source.fingerprint)

    def _guesses(self, snapshot: Snapshot) -> Iterator[tuple[int, tuple[Cell, float | str]]]:
        """For the encoded rows that have no label and can be read. The probability is the least sure class's."""
        texts = self._loop.texts
        classifier = texts.fit(snapshot.classes, self._cells(snapshot))
        if not classifier:
            return
        unlabelled = (row for row in range(texts.encoded) if row not in snapshot.labels)
        rows = [row for row in unlabelled if not texts.embedder.why_unread(texts.pool.documents[row])]
        for start in range(0, len(rows), _GUESSED_AT_ONCE):
            chunk = rows[start : start + _GUESSED_AT_ONCE]
            logits = classifier.logits(texts.texts(chunk))
            probabilities = classifier.task.probabilities(logits).tolist()
            for row, cell, chances in zip(chunk, classifier.decide(logits), probabilities, strict=True):
                chosen = [round(chances[classifier.task.labels.index(name)], 4) for name in classes_in(cell)]
                yield row, (cell, min(chosen, default=""))
