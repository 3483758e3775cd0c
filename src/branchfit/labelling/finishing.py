"""The end of a project: its export, and a model trained on that by `branchfit fit`.

What the page says of them is read from the files, so that it holds after a restart.
"""

import json
import os
import re
import shlex
import subprocess
import sys
import threading
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from typing import Any

from branchfit.data.readers.sources import Files
from branchfit.errors import BranchFitError
from branchfit.labelling.exporting import Contents, Export
from branchfit.labelling.loop import Loop, Snapshot
from branchfit.labelling.pool import TextFile
from branchfit.labelling.project import writing_to
from branchfit.labelling.score import FEWEST_SCORED, Estimate
from branchfit.run.predictions import FILE_NAME as PREDICTIONS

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
        self._loop = loop
        self._file = file
        self._overrides = overrides
        self._export = Export(loop, file)
        self._run = loop.project.folder / "run"
        self._lock = threading.Lock()
        self._training: subprocess.Popen[str] | None = None
        self._file_has_changed = False
        self._exported: Contents | None = None
        self._trained: Contents | None = None
        """What the model learned from, if that is what is exported."""
        earlier = Finished(running=False)
        self._describe_files(earlier)
        self.state = earlier if earlier.files else None

    def status(self) -> dict[str, Any] | None:
        """The state, and which of its files lack changes that were made since."""
        if not self.state:
            return None
        latest = self._export.contents_of(self._loop.snapshot())
        is_export_old = self._file_has_changed or self._exported != latest
        return asdict(self.state) | {"old_export": is_export_old, "old_model": self._trained != latest}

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
                self._export.write(snapshot)
            if train:
                self._train(state)
        except (BranchFitError, OSError) as error:
            state.error = str(error)
        finally:
            try:
                self._describe_files(state)
            finally:
                state.running = False

    def _describe_files(self, state: Finished) -> None:
        self._file_has_changed = self._export.file_has_changed()
        self._exported = self._export.read()
        self._trained = None
        table = self._export.table
        if table and self._export.rows.is_file():
            state.files |= {"table": str(table), "labels": str(self._export.rows)}
        if not (self._run / "model").is_dir():
            return
        state.files["model"] = str(self._run)
        predict = ["branchfit", "predict", str(self._run), self._file.location, *self._file.reading_options]
        state.command = shlex.join([*predict, "--out", "predicted.csv"])
        # A run whose records are lost or damaged still has its model, which then counts as old.
        with suppress(OSError, ValueError, LookupError, BranchFitError):
            record = json.loads((self._run / "run.json").read_bytes())
            is_of_export = record["identity"]["data.train"] == Files(str(self._export.rows)).fingerprint
            # Until a run has its metrics, the model in its folder is that of the run before.
            if self._exported and is_of_export and "metrics" in record:
                self._trained = self._exported
                state.warnings = list(dict.fromkeys([*state.warnings, *record["warnings"]]))
                state.score = self._score(self._exported)

    def _train(self, state: Finished) -> None:
        state.step = "Preparing to train"
        options = {
            "out": self._run,
            "classes": self._export.classes,
            "label": self._export.column,
            "task": self._file.task,
            "pretrained": self._loop.texts.embedder.name,
        }
        device = self._loop.texts.embedder.model.compute.device
        words = [
            *(f"--{name}={value}" for name, value in options.items()),
            *(f"--text={column}" for column in self._file.text),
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
                str(self._export.rows.absolute()),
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

    def _score(self, trained: Contents) -> dict[str, Any] | None:
        """Of the trained model, from its out-of-fold predictions for the rows that were drawn at random."""
        keys = list(trained.cells)
        lines = map(json.loads, (self._run / PREDICTIONS).read_bytes().splitlines())
        drawn = [line for line in lines if keys[line["row"]] in self._loop.project.labels.drawn]
        if len(drawn) < FEWEST_SCORED:
            return None
        predicted = [line["predicted"] for line in drawn]
        return Estimate.of(len(keys), predicted, [line["label"] for line in drawn])._asdict()
