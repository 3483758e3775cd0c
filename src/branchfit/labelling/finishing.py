"""The end of a project: its labels as files, and a model trained on them by `branchfit fit`."""

import json
import os
import re
import shlex
import subprocess
import sys
import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import yaml

from branchfit.data.readers.records import column_key
from branchfit.data.readers.rows import Rows
from branchfit.data.spreadsheet import SpreadsheetWriter
from branchfit.errors import BranchFitError
from branchfit.files import atomic, write_text
from branchfit.labelling.labels import classes_in
from branchfit.labelling.loop import Loop, Snapshot
from branchfit.labelling.pool import TextFile, text_key
from branchfit.labelling.project import writing_to
from branchfit.labelling.score import FEWEST_SCORED, Estimate
from branchfit.run.predictions import FILE_NAME as PREDICTIONS
from branchfit.tasks.cell import Cell

_GUESSED_AT_ONCE = 5000
_PROGRESS = re.compile(r"(.+): ([\d,]+)/([\d,]+), (\S+) left")


@dataclass
class Finished:
    """How far the work has come, as the page shows it."""

    running: bool = True
    step: str = "Exporting the labels"
    share: float | None = None
    error: str = ""
    warnings: list[str] = field(default_factory=list)
    files: dict[str, str] = field(default_factory=dict)
    score: dict[str, Any] | None = None
    command: str = ""


class Finisher:
    def __init__(self, loop: Loop, file: TextFile, overrides: Sequence[str] = ()) -> None:
        """`overrides` are settings for the training."""
        self._loop, self._file, self._overrides = loop, file, overrides
        folder = loop.project.folder
        self._table, self._rows = folder / "labelled.csv", folder / "labels.jsonl"
        self._classes, self._run = folder / "classes.yaml", folder / "run"
        self._column = "label" if file.label[1:] else file.label[0]
        self._lock = threading.Lock()
        self._training: subprocess.Popen[str] | None = None
        self.state: Finished | None = None

    def start(self, train: bool) -> None:
        with self._lock:
            if self.state and self.state.running:
                raise BranchFitError("the project is already being finished: wait for that")
            snapshot = self._loop.snapshot()
            if train and len({str(label.cell) for label in snapshot.labels.values()}) < 2:
                raise BranchFitError("a model needs rows of two classes or more: label some")
            self.state = Finished()
            threading.Thread(target=self._finish, args=(snapshot, train, self.state), daemon=True).start()

    def stop(self) -> None:
        """The training saves a checkpoint, and resumes from it if the labels stay the same."""
        if self._training:
            self._training.terminate()
            self._training.wait()

    def _finish(self, snapshot: Snapshot, train: bool, state: Finished) -> None:
        try:
            with writing_to(self._loop.project.folder):
                self._export(snapshot)
            state.files = {"table": str(self._table), "labels": str(self._rows)}
            if train:
                self._train(state)
                state.files["model"], state.score = str(self._run), self._score(snapshot)
                state.command = shlex.join(
                    [
                        "branchfit",
                        "predict",
                        str(self._run),
                        self._file.location,
                        *self._file.reading_options,
                        "--out",
                        "predicted.csv",
                    ]
                )
        except (BranchFitError, OSError) as error:
            state.error = str(error)
        finally:
            state.running = False

    def _export(self, snapshot: Snapshot) -> None:
        pool, text = self._loop.pool, self._file.text
        # Apart from the table, where a spreadsheet needs some texts escaped and an empty cell is ambiguous.
        rows = (
            {**dict(zip(text, pool.documents[row], strict=True)), self._column: label.cell}
            for row, label in snapshot.labels.items()
        )
        write_text(self._rows, "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows))
        write_text(self._classes, yaml.safe_dump(snapshot.classes, allow_unicode=True, sort_keys=False))
        guesses, replaced = dict(self._guesses(snapshot)), set(map(column_key, self._file.label))
        with (
            atomic(self._table) as scratch,
            scratch.open("wb") as stream,
            SpreadsheetWriter(stream, for_excel=True) as writer,
        ):
            for row in Rows(self._file.source(), text):
                place = pool.places.get(text_key(row.document), -1)
                label = snapshot.labels[place].cell if place in snapshot.labels else ""
                guess, probability = guesses.get(place, ("", ""))
                own = {name: cell for name, cell in row.record.cells.items() if column_key(name) not in replaced}
                writer.write(
                    row.record._replace(cells=own),
                    {self._column: label, "guess": guess, "guess_probability": probability},
                )

    def _guesses(self, snapshot: Snapshot) -> Iterator[tuple[int, tuple[Cell, float | str]]]:
        """For the encoded rows that have no label. The probability is that of the least sure class that is chosen."""
        texts, cells = self._loop.texts, {row: label.cell for row, label in snapshot.labels.items()}
        if not (guesser := texts.fit(snapshot.classes, cells)):
            return
        rows = [row for row in range(texts.encoded) if row not in cells]
        for start in range(0, len(rows), _GUESSED_AT_ONCE):
            own = rows[start : start + _GUESSED_AT_ONCE]
            logits = guesser.logits(guesser.space.features(texts.texts(own)))
            for row, cell, chances in zip(
                own, guesser.task.decide(logits), guesser.task.probabilities(logits).tolist(), strict=True
            ):
                chosen = [round(chances[guesser.task.labels.index(name)], 4) for name in classes_in(cell)]
                yield row, (cell, min(chosen, default=""))

    def _train(self, state: Finished) -> None:
        state.step = "Preparing to train"
        options = {"out": self._run, "classes": self._classes, "label": self._column, "task": self._file.task}
        options["pretrained"] = self._loop.texts.embedder.name
        device = self._loop.texts.embedder.model.compute.device
        words = [
            *(f"--{name}={value}" for name, value in options.items()),
            *(f"--text={own}" for own in self._file.text),
            f"trainer.accelerator={device.type}",
            *([] if device.index is None else [f"trainer.devices=[{device.index}]"]),
        ]
        self._training = subprocess.Popen(
            [
                sys.executable,
                "-P",
                "-m",
                "branchfit",
                "fit",
                str(self._rows.absolute()),
                *words,
                "overwrite=true",
                *self._overrides,
            ],
            env=os.environ | {"_BRANCHFIT_PROGRESS_SECONDS": "1", "PYTHONIOENCODING": "utf-8"},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
            encoding="utf-8",
        )
        last = ""
        with self._training as training:
            for last in map(str.strip, training.stderr or ()):
                if found := _PROGRESS.match(last):
                    done, total = (int(found[at].replace(",", "")) for at in (2, 3))
                    state.step, state.share = f"{found[1]}: {found[4]} left", done / total
                elif last.startswith("warning: ") and (warning := last.removeprefix("warning: ")) not in state.warnings:
                    state.warnings.append(warning)
        if training.returncode:
            raise BranchFitError(f"the labels are exported, but training failed: {last.removeprefix('error: ')}")

    def _score(self, snapshot: Snapshot) -> dict[str, Any] | None:
        """Of the trained model, from its out-of-fold predictions for the rows that were drawn at random."""
        path, origins = self._run / PREDICTIONS, [label.origin for label in snapshot.labels.values()]
        rows = map(json.loads, path.read_bytes().splitlines() if path.is_file() else ())
        right = [row["predicted"] == row["label"] for row in rows if origins[row["row"]] == "random"]
        return Estimate.of(len(origins), right)._asdict() if len(right) >= FEWEST_SCORED else None
