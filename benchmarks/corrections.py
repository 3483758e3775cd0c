"""What corrections do to a model that `branchfit fit` made from 250 labels.

    python -m benchmarks corrections DATA/suite [--refit]

All its mistakes among 1,000 other training rows are corrected, by `update` and through a running service, at once and
in five rounds. The figures are its accuracy on all the test rows, and each change. --refit also fits again on all those
rows.
"""

import tempfile
import time

import numpy as np

from benchmarks.common.models import add_model_options, fitted, labels, texts
from benchmarks.common.options import parser_of
from benchmarks.common.service import call, serving
from benchmarks.common.tables import print_by_set
from benchmarks.suite.cells import shuffled

SEED = 100
ROUNDS = 5
# The rows between the labels and these were used to choose the method and its constants.
POOL = slice(1750, 2750)


def accuracy(guesses, rows):
    return 100 * np.mean(np.array(guesses) == labels(rows))


def wrong(guesses, rows):
    return [row for row, guess in zip(rows, guesses, strict=True) if guess != row.label]


def in_rounds(pool):
    size = len(pool) // ROUNDS
    return [pool[start : start + size] for start in range(0, len(pool), size)]


def by_update(model, batches):
    for batch in batches:
        corrections = wrong(model.predict(texts(batch)), batch)
        if corrections:
            model = model.update(texts(corrections), [row.label for row in corrections])
    return model


def by_feedback(server, head, classes, batches, test):
    def guesses(rows, by):
        return [row["label"] for row in call(server, "/predict", {"texts": texts(rows), "heads": [by]})["predictions"]]

    latest = "label"
    for batch in batches:
        # Feedback cannot add a class.
        corrections = [row for row in wrong(guesses(batch, latest), batch) if row.label in classes]
        if not corrections:
            continue
        body = {"texts": texts(corrections), "labels": [row.label for row in corrections]}
        state = call(server, "/feedback", {"head": head, "base": "label", **body})
        while state["pending"] and not state["error"]:
            time.sleep(0.2)
            state = call(server, f"/feedback?head={head}")
        assert not state["error"], state["error"]
        latest = head
    return accuracy(guesses(test, latest), test)


def figures_of(options, name):
    rows = shuffled(options.data / name / "train.parquet", SEED)
    test = shuffled(options.data / name / "test.parquet", "test")
    title = f"corrections-{name}-{options.labels}"
    model = fitted(options, title, rows[: options.labels])
    ways = {"at once": [rows[POOL]], "in rounds": in_rounds(rows[POOL])}
    before = accuracy(model.predict(texts(test)), test)
    after = {f"update {way}": accuracy(by_update(model, ways[way]).predict(texts(test)), test) for way in ways}
    with tempfile.TemporaryDirectory() as learned, serving(options.models / title, "--learn", learned) as server:
        for way, batches in ways.items():
            after[f"feedback {way}"] = by_feedback(server, way.replace(" ", "_"), model.labels, batches, test)
    if options.refit:
        # With nothing held out, to save time.
        again = fitted(options, f"{title}-again", rows[: options.labels] + rows[POOL], {"data.holdout": 0})
        after["fitting again"] = accuracy(again.predict(texts(test)), test)
    return {"before": before} | {way: score - before for way, score in after.items()}


def main():
    parser = parser_of(__doc__)
    add_model_options(parser, labels=250)
    parser.add_argument("--refit", action="store_true")
    options = parser.parse_args()
    print_by_set((name, figures_of(options, name)) for name in options.sets)
