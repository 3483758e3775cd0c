"""The labelling page's first minutes: whether it keeps learning from a cold start, and its first multi-label guesses.

    python benchmarks/labelling_first_minutes.py starts DATA/suite/banking77 --pretrained bundled
    python benchmarks/labelling_first_minutes.py guesses DATA/goemotions

`starts` opens a new project with an empty cache of states, and labels through the page's own routes as fast as they
answer, until the pool is encoded. A start has kept learning if nothing failed in the background, and the model then
takes in a class that is added. The starts share one process, which saves only its imports.

`guesses` labels the rows that the loop asks for with their true classes, in another pool of training rows for each
seed, and scores the guesses for the test rows. The constant answer is whichever set of the commonest classes is best
on those test rows.
"""

import argparse
import logging
import os
import random
import shutil
import tempfile
import time
from collections import Counter
from pathlib import Path
from statistics import fmean

from fastapi.testclient import TestClient
from pyarrow import parquet

from branchfit.cache import usual_cache_folder
from branchfit.labelling.embedding import Embedder
from branchfit.labelling.encoded import EncodedPool
from branchfit.labelling.finishing import Finisher
from branchfit.labelling.labels import AddClass, SetLabel, classes_in
from branchfit.labelling.loop import Loop
from branchfit.labelling.page.app import create_app
from branchfit.labelling.page.views import Views
from branchfit.labelling.pool import Pool, TextFile, text_key
from branchfit.labelling.project import Project
from branchfit.labelling.score import Estimate
from branchfit.tasks.cell import Cell

# It is encoded in three chunks, so the n-grams change twice while rows are being labelled.
POOL = 1300
SECONDS_TO_LEARN = 60
LABELS_TO_A_REFIT = 2


def sampled(path: Path, count: int, seed: int) -> tuple[Pool, dict[str, Cell]]:
    """With each text's true label, by key."""
    table = parquet.read_table(path)
    rows = table.take(random.Random(seed).sample(range(len(table)), min(count, len(table)))).to_pylist()
    truth = {text_key((row["text"],)): row["label"] for row in rows}
    return Pool.of(enumerate((row["text"],) for row in rows), {}), truth


def new_loop(project: Project, texts: EncodedPool, classes: set[str], seed: int) -> Loop:
    loop = Loop(project, texts, seed)
    for name in sorted(classes):
        loop.act("person", AddClass(name=name))
    return loop


class Errors(logging.Handler):
    def __init__(self) -> None:
        super().__init__(logging.ERROR)
        self.messages: list[str] = []

    def emit(self, record: logging.LogRecord) -> None:
        self.messages.append(record.getMessage())


def learns_a_new_class(loop: Loop) -> bool:
    loop.act("person", AddClass(name="something else"))
    deadline = time.monotonic() + SECONDS_TO_LEARN
    while not (loop.classifier or loop.failure) and time.monotonic() < deadline:
        time.sleep(0.05)
    return loop.classifier is not None


def cold_start(options: argparse.Namespace, seed: int) -> tuple[int, bool]:
    """The number of labels that were given while the pool was being encoded, and whether the model still learns."""
    shutil.rmtree(usual_cache_folder() / "states", ignore_errors=True)
    pool, truth = sampled(options.data / "train.parquet", options.pool, seed)
    texts = EncodedPool(pool, Embedder(options.pretrained, pool.documents), "single_label")
    file = TextFile("texts")
    with tempfile.TemporaryDirectory() as scratch, Project.open(Path(scratch)) as project:
        loop = new_loop(project, texts, set(truth.values()), seed)
        app = create_app(loop, Views(loop, file), Finisher(loop, file), None, loopback=True)
        with loop.running(), TestClient(app, "http://localhost/api/", headers={"Labeller": "person"}) as client:
            while not (texts.complete or loop.failure) and (turn := client.post("next").json()["turn"]):
                action = {"kind": "label", "keys": [turn["key"]], "cell": truth[turn["key"]], "origin": turn["origin"]}
                if turn["guess"]:
                    client.get("explanation", params={"key": turn["key"], "name": action["cell"]}).raise_for_status()
                client.post("act", json=action).raise_for_status()
            return len(project.labels.by_key), learns_a_new_class(loop)


def measure_starts(options: argparse.Namespace) -> None:
    errors = Errors()
    logging.getLogger("branchfit").addHandler(errors)
    stopped = 0
    with tempfile.TemporaryDirectory() as cache:
        os.environ["BRANCHFIT_CACHE"] = cache
        for seed in range(options.starts):
            errors.messages.clear()
            labels, learns = cold_start(options, seed)
            stopped += bool(errors.messages) or not learns
            outcome = errors.messages[0] if errors.messages else "it learns" if learns else "it does not learn"
            print(f"start {seed + 1}, with {labels} labels while encoding: {outcome}", flush=True)
    print(f"{stopped} of {options.starts} starts stopped learning")


def scores(guesses: list[Cell], cells: list[Cell]) -> tuple[float, float]:
    """Micro F1, and the share of rows that are wholly right."""
    right = fmean(set(guess) == set(cell) for guess, cell in zip(guesses, cells, strict=True))
    return 100 * Estimate.of(0, guesses, cells).accuracy, 100 * right


def measure_guesses(options: argparse.Namespace) -> None:
    test = parquet.read_table(options.data / "test.parquet").to_pylist()
    documents = [(row["text"],) for row in test]
    cells = [row["label"] for row in test]
    embedder = Embedder(options.pretrained, documents)
    embedded = embedder.embed(documents, keep=True)
    commonest = [name for name, _ in Counter(name for cell in cells for name in cell).most_common()]
    constants = [scores([commonest[:count]] * len(cells), cells) for count in range(len(commonest))]
    print(f"{len(test):,} test rows, on {embedder.name}")
    print("| seed | F1 | wholly right | no class | the page's score |\n|---|---|---|---|---|")
    print(f"| constant | {max(f1 for f1, _ in constants):.1f} | {max(right for _, right in constants):.1f} | | |")
    figures = []
    for seed in range(options.seeds):
        pool, truth = sampled(options.data / "train.parquet", options.pool, seed)
        texts = EncodedPool(pool, embedder, "multi_label")
        while not texts.complete:
            texts.encode_more()
        classes = {*commonest, *(name for cell in truth.values() for name in classes_in(cell))}
        with tempfile.TemporaryDirectory() as scratch, Project.open(Path(scratch)) as project:
            loop = new_loop(project, texts, classes, seed)
            for count in range(options.labels):
                if count % LABELS_TO_A_REFIT == 0:
                    loop.refit()
                row, origin = loop.next_turn("person")
                loop.act("person", SetLabel(keys=(pool.keys[row],), cell=truth[pool.keys[row]], origin=origin))
            loop.refit()
            loop.rescore()
            guesses = loop.classifier.decide(loop.classifier.logits(embedded))
        figures.append([*scores(guesses, cells), 100 * fmean(not guess for guess in guesses)])
        shown = loop.score.curve[-1]
        interval = f"{100 * shown.accuracy:.0f} ({100 * shown.low:.0f} to {100 * shown.high:.0f})"
        print(f"| {seed} | {' | '.join(f'{value:.1f}' for value in figures[-1])} | {interval} |", flush=True)
    print(f"| **mean** | {' | '.join(f'{fmean(column):.1f}' for column in zip(*figures, strict=True))} | |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("work", choices=["starts", "guesses"])
    parser.add_argument("data", type=Path)
    parser.add_argument("--starts", type=int, default=50)
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--labels", type=int, default=60)
    parser.add_argument("--pool", type=int, default=POOL)
    parser.add_argument("--pretrained", default="auto")
    options = parser.parse_args()
    (measure_starts if options.work == "starts" else measure_guesses)(options)


if __name__ == "__main__":
    main()
