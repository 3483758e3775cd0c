"""Wall and CPU seconds of each command, through each interface that has it, on small and large inputs.

    python -m benchmarks every_command DATA/suite/tweet_rationales/train.parquet [--only predict] [--through runtime]

A size is a number of labels and a number of texts, from different rows of the file.

    fit                         learns the labels
    update                      learns as many other ones, up to 1,000
    predict, count, drift,
    discover, audit, suggest    read the texts. `audit` has all their labels, and `count` and `suggest` have a tenth
    explain                     one text, which joins a hundredth of the texts
    start                       a new process opens the model and predicts one text

A command is timed as a whole process. The other interfaces are timed by the call, after an untimed one on a few rows
for all but `fit`. No call finds a text's states in the cache. The model is that of the first size's `fit` command.
"""

import argparse
import csv
import os
import random
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from functools import cached_property, partial
from itertools import count
from pathlib import Path
from typing import NamedTuple
from unittest.mock import patch

import torch
import yaml
from pyarrow import parquet

import branchfit
import branchfit_runtime
from benchmarks.common import commands
from benchmarks.common.options import parser_of
from benchmarks.common.service import Server, call, serving
from benchmarks.common.tables import print_table
from branchfit.serving.http.limits import Limits

COMMANDS = ("fit", "export", "start", "predict", "explain", "count", "drift", "update", "suggest", "audit", "discover")
INTERFACES = ("command", "python", "service", "runtime")
SIZES = ((48, 100), (1000, 5000))
WARM_UP_SIZE = (6, 30)
# Their time does not depend on the input.
TIMED_ONCE = ("export", "start")
CHECKED_EVERY = 10
TEXTS_A_REQUEST = 1000
POLLING_SECONDS = 0.2


class Seconds(NamedTuple):
    wall: float
    cpu: float


class Inputs:
    """Of one size."""

    def __init__(self, rows: Sequence[tuple[str, str]], n_labels: int, n_texts: int) -> None:
        if n_labels + n_texts > len(rows):
            sys.exit(f"error: the file has only {len(rows):,} rows: give a smaller --size")
        self.title = f"{n_labels:,} labels, {n_texts:,} texts"
        self.learned, self.learned_labels = map(list, zip(*rows[:n_labels], strict=True))
        self.texts, self.labels = map(list, zip(*rows[-n_texts:], strict=True))
        self.checked_labels = [None if row % CHECKED_EVERY else label for row, label in enumerate(self.labels)]
        self.explained = " ".join(self.texts[: max(1, n_texts // 100)])


class Workshop:
    """What the interfaces share: a folder, and the model with its export. Those two are timed as they are made."""

    def __init__(self, folder: Path, first: Inputs, options: argparse.Namespace, stack: ExitStack) -> None:
        self.first = first
        self.overrides = options.overrides
        self.stack = stack
        self.model_path = options.model or folder / "model"
        self.exported_path = folder / "model.onnx"
        self._folder = folder
        self._numbers = count()

    def new_path(self, suffix: str = "") -> Path:
        return self._folder / f"{next(self._numbers)}{suffix}"

    def new_file(self, texts: Sequence[str], labels: Sequence[str | None]) -> Path:
        path = self.new_path(".csv")
        with path.open("w", encoding="utf-8", newline="") as file:
            csv.writer(file).writerows([("text", "label"), *zip(texts, labels, strict=True)])
        return path

    def cold_cache(self) -> dict[str, str]:
        scratch = self.new_path()
        scratch.mkdir()
        return {"BRANCHFIT_CACHE": commands.cold_cache(scratch).removeprefix("cache=")}

    def model(self) -> Path:
        if not self.model_path.exists():
            Command(self).fit(self.first)
        return self.model_path

    def exported(self) -> Path:
        if not self.exported_path.exists():
            Command(self).export(self.first)
        return self.exported_path

    def corrections(self, inputs: Inputs) -> tuple[list[str], list[str]]:
        """As many of the texts as there are labels. The service limits their number, and takes no new class."""
        classes = branchfit.load(self.model()).labels
        rows = [row for row, label in enumerate(inputs.labels) if label in classes]
        rows = rows[: min(len(inputs.learned), Limits.feedback_texts)]
        return [inputs.texts[row] for row in rows], [inputs.labels[row] for row in rows]


def process_seconds(*arguments: object) -> Seconds:
    cost = commands.measure(sys.executable, "-m", *arguments)
    return Seconds(cost.seconds, cost.cpu_seconds)


def call_seconds(work: Callable[[], object], cpu_clock: Callable[[], float] = time.process_time) -> Seconds:
    began = Seconds(time.perf_counter(), cpu_clock())
    work()
    return Seconds(time.perf_counter() - began.wall, cpu_clock() - began.cpu)


class Interface:
    """A subclass has a method for each of its commands, which takes the inputs and gives the seconds."""

    def __init__(self, workshop: Workshop) -> None:
        self.workshop = workshop


class Command(Interface):
    def fit(self, inputs: Inputs) -> Seconds:
        out = self.workshop.new_path() if self.workshop.model_path.exists() else self.workshop.model_path
        file = self.workshop.new_file(inputs.learned, inputs.learned_labels)
        return process_seconds("branchfit", "fit", file, *self.workshop.overrides, "--out", out)

    def export(self, inputs: Inputs) -> Seconds:
        return process_seconds("branchfit", "export", self.workshop.model(), self.workshop.exported_path)

    def start(self, inputs: Inputs) -> Seconds:
        return self._with_model("predict", inputs.texts[:1], inputs.labels[:1])

    def predict(self, inputs: Inputs) -> Seconds:
        return self._with_model("predict", inputs.texts, inputs.labels)

    def explain(self, inputs: Inputs) -> Seconds:
        return process_seconds("branchfit", "explain", self.workshop.model(), "--", inputs.explained)

    def count(self, inputs: Inputs) -> Seconds:
        return self._with_model("count", inputs.texts, inputs.checked_labels)

    def drift(self, inputs: Inputs) -> Seconds:
        return self._with_model("drift", inputs.texts, inputs.labels)

    def update(self, inputs: Inputs) -> Seconds:
        return self._with_model("update", *self.workshop.corrections(inputs), "--out", self.workshop.new_path())

    def suggest(self, inputs: Inputs) -> Seconds:
        return process_seconds("branchfit", "suggest", self.workshop.new_file(inputs.texts, inputs.checked_labels))

    def audit(self, inputs: Inputs) -> Seconds:
        return process_seconds("branchfit", "audit", self.workshop.new_file(inputs.texts, inputs.labels))

    def discover(self, inputs: Inputs) -> Seconds:
        return process_seconds("branchfit", "discover", self.workshop.new_file(inputs.texts, inputs.labels))

    def _with_model(self, name: str, texts: Sequence[str], labels: Sequence[str | None], *more: object) -> Seconds:
        return process_seconds("branchfit", name, self.workshop.model(), self.workshop.new_file(texts, labels), *more)


class Runtime(Interface):
    @cached_property
    def classifier(self):
        return branchfit_runtime.load(self.workshop.exported(), torch.get_num_threads())

    def start(self, inputs: Inputs) -> Seconds:
        exported = self.workshop.exported()
        return process_seconds("benchmarks.sides.one_answer", "branchfit_runtime", exported, inputs.texts[0])

    def predict(self, inputs: Inputs) -> Seconds:
        return call_seconds(partial(self.classifier.predict, inputs.texts))

    def explain(self, inputs: Inputs) -> Seconds:
        return call_seconds(partial(self.classifier.explain, inputs.explained))


class Python(Runtime):
    """Its classifier predicts and explains as the runtime's does."""

    @cached_property
    def classifier(self):
        return branchfit.load(self.workshop.model())

    def start(self, inputs: Inputs) -> Seconds:
        return process_seconds("benchmarks.sides.one_answer", "branchfit", self.workshop.model(), inputs.texts[0])

    def fit(self, inputs: Inputs) -> Seconds:
        pairs = (override.split("=", 1) for override in self.workshop.overrides)
        settings = {key: yaml.safe_load(value) for key, value in pairs}
        return call_seconds(partial(branchfit.fit, inputs.learned, inputs.learned_labels, settings=settings))

    def count(self, inputs: Inputs) -> Seconds:
        return call_seconds(partial(self.classifier.count, inputs.texts, inputs.checked_labels))

    def update(self, inputs: Inputs) -> Seconds:
        return call_seconds(partial(self.classifier.update, *self.workshop.corrections(inputs)))

    def suggest(self, inputs: Inputs) -> Seconds:
        return call_seconds(partial(branchfit.suggest, inputs.texts, inputs.checked_labels))

    def audit(self, inputs: Inputs) -> Seconds:
        return call_seconds(partial(branchfit.audit, inputs.texts, inputs.labels))

    def discover(self, inputs: Inputs) -> Seconds:
        return call_seconds(partial(branchfit.discover, inputs.texts))


class Service(Interface):
    """Its CPU time is the server's."""

    @cached_property
    def server(self) -> Server:
        learned = self.workshop.new_path()
        return self.workshop.stack.enter_context(serving(self.workshop.model(), "--learn", learned))

    def predict(self, inputs: Inputs) -> Seconds:
        def post_all(server: Server) -> None:
            for first in range(0, len(inputs.texts), TEXTS_A_REQUEST):
                call(server, "/predict", {"texts": inputs.texts[first : first + TEXTS_A_REQUEST]})

        return self._seconds(post_all)

    def explain(self, inputs: Inputs) -> Seconds:
        return self._seconds(lambda server: call(server, "/explain", {"texts": [inputs.explained]}))

    def update(self, inputs: Inputs) -> Seconds:
        """Feedback to a new head, until that has learned it."""
        head = f"user{self.workshop.new_path().name}"
        base = call(self.server, "/heads")["default"]
        texts, labels = self.workshop.corrections(inputs)

        def teach(server: Server) -> None:
            state = call(server, "/feedback", {"head": head, "base": base, "texts": texts, "labels": labels})
            while state["pending"] and not state["error"]:
                time.sleep(POLLING_SECONDS)
                state = call(server, f"/feedback?head={head}")
            if state["error"]:
                raise commands.RunFailedError(state["error"])

        return self._seconds(teach)

    def _seconds(self, work: Callable[[Server], object]) -> Seconds:
        server = self.server
        return call_seconds(partial(work, server), lambda: sum(server.process.cpu_times()[:2]))


def timed_rows(
    workshop: Workshop, sizes: Sequence[Inputs], warm_up: Inputs, options: argparse.Namespace
) -> Iterator[list[str]]:
    kinds = dict(zip(INTERFACES, (Command, Python, Service, Runtime), strict=True))
    interfaces = [kinds[name](workshop) for name in options.through]

    def cell(interface: Interface, name: str, inputs: Inputs) -> str:
        if not hasattr(interface, name):
            return ""
        warms_up = inputs is sizes[0] and not isinstance(interface, Command) and name not in ("fit", "start")
        for given in [warm_up, inputs] if warms_up else [inputs]:
            with patch.dict(os.environ, workshop.cold_cache()):
                seconds = getattr(interface, name)(given)
        return f"{seconds.cpu:.2f} ({seconds.wall:.2f})"

    for name in sorted(options.only, key=COMMANDS.index):
        for inputs in sizes[:1] if name in TIMED_ONCE else sizes:
            cells = [cell(interface, name, inputs) for interface in interfaces]
            if any(cells):
                yield [f"`{name}`", "" if name in TIMED_ONCE else inputs.title, *cells]


def main() -> None:
    parser = parser_of(__doc__)
    parser.add_argument("file", type=Path, help="Parquet, with a text and one label in each row")
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE", help="for each fit")
    parser.add_argument("--only", nargs="+", choices=COMMANDS, default=COMMANDS)
    parser.add_argument("--through", nargs="+", choices=INTERFACES, default=INTERFACES)
    parser.add_argument(
        "--size", nargs=2, type=int, action="append", metavar=("LABELS", "TEXTS"), help=f"{SIZES} by default"
    )
    parser.add_argument("--model", type=Path, help="where the model is kept. One that is there is used")
    options = parser.parse_intermixed_args()
    table = parquet.read_table(options.file, columns=["text", "label"])
    rows = [(row["text"], row["label"]) for row in table.to_pylist()]
    random.Random(0).shuffle(rows)
    sizes = [Inputs(rows, *size) for size in options.size or SIZES]
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        workshop = Workshop(Path(folder), sizes[0], options, stack)
        print("CPU seconds, with wall seconds in brackets\n")
        print_table(["", "size", *options.through], timed_rows(workshop, sizes, Inputs(rows, *WARM_UP_SIZE), options))
        if workshop.exported_path.exists():
            print(f"The exported file takes {workshop.exported_path.stat().st_size / 1e6:.0f} MB.")
