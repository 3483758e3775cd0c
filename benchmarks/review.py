"""Does review keep its promise, and does `drift` flag the files that have changed?

    python -m benchmarks review DATA/suite

Each set gets one fit with nothing set. Review is scored on up to 1,000 test rows, at --min-accuracy 0.9. For drift, 200
files are drawn from training rows that the model did not learn, and 200 more take a fifth of their rows from the other
sets.
"""

import random
import warnings
from statistics import fmean

import numpy as np

from benchmarks.common.models import add_model_options, fitted, labels, texts
from benchmarks.common.options import parser_of
from benchmarks.common.tables import print_table
from benchmarks.suite.cells import GROUPS, MOST_SCORED, shuffled
from branchfit.fitting.summary import expected_counts
from branchfit.inference.drift import compared

PROMISE = 0.9
FILES = 200
FILE_ROWS = 200
ROWS_OF_ANOTHER_SET = 30
COLUMNS = ("set", "accuracy", "rows kept", "accuracy on those", "like files flagged", "changed files flagged")


def review(model, rows):
    with warnings.catch_warnings(action="ignore"):
        kept = ~model.needs_review(texts(rows), PROMISE)
    right = np.array(model.predict(texts(rows))) == labels(rows)
    return right.mean(), kept.mean(), right[kept].mean() if kept.any() else None


def drift(model, like_rows, other_rows):
    head = model._head
    plain = head.without_adapter()
    documents = [(text,) for text in texts(like_rows + other_rows)]
    outputs = model._model.outputs(documents, {"head": head, "plain": plain})
    is_novel = plain.summary.novelty(outputs["plain"]) > 1
    chooser = random.Random(0)

    def flagged(off_topic):
        file = chooser.choices(range(len(like_rows)), k=FILE_ROWS - off_topic)
        file += chooser.choices(range(len(like_rows), len(documents)), k=off_topic)
        predicted = expected_counts(head.description.task, outputs["head"].logits[file]).tolist()
        return compared(head, FILE_ROWS, int(is_novel[file].sum()), predicted)["drift"]

    return [fmean(flagged(off_topic) for _ in range(FILES)) for off_topic in (0, FILE_ROWS // 5)]


def cells_of(options, name):
    rows = shuffled(options.data / name / "train.parquet", 0)
    model = fitted(options, f"review-{name}-{options.labels}", rows[: options.labels])
    others = [
        row
        for other in GROUPS["ten"]
        if other != name
        for row in shuffled(options.data / other / "train.parquet", 0)[:ROWS_OF_ANOTHER_SET]
    ]
    test = shuffled(options.data / name / "test.parquet", "test")[:MOST_SCORED]
    shares = [*review(model, test), *drift(model, rows[options.labels :][:MOST_SCORED], others)]
    return [f"`{name}`", *("" if share is None else f"{100 * share:.1f}" for share in shares)]


def main():
    parser = parser_of(__doc__)
    add_model_options(parser, labels=1000)
    options = parser.parse_args()
    print_table(COLUMNS, (cells_of(options, name) for name in options.sets))
