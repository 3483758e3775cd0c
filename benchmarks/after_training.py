"""Review, novelty, drift and new classes, on models from `branchfit fit`.

    python benchmarks/after_training.py DATA/suite review drift        # the ten sets, with 1,000 labels
    python benchmarks/after_training.py DATA/suite new_class --sets trec6 banking77
    python benchmarks/after_training.py DATA/suite novelty --sets clinc150

Models are kept in --models, so that the parts share them and a rerun is quick. Drawn files come from
training rows that the model did not learn. Scores are on the test rows.
"""

import argparse
import random
import sys
import warnings
from collections import Counter
from pathlib import Path
from statistics import fmean

import numpy as np
from pyarrow import parquet
from sklearn.metrics import f1_score, roc_auc_score

import branchfit
from branchfit.fitting.summary import expected_counts
from branchfit.inference.drift import compared

sys.path.insert(0, str(Path(__file__).with_name("suite")))
from cells import GROUPS, shuffled

LABELS, MOST_TEST_ROWS, NEW_ROWS, FILE_ROWS, FILES = 1000, 1000, 10, 200, 200


def fitted(options, name, rows, **settings):
    if not (path := options.models / name).is_dir():
        texts, labels = zip(*rows, strict=True)
        branchfit.fit(texts, labels, pretrained=options.pretrained, settings={"baselines": [], **settings}).save(path)
    return branchfit.load(path)


def split(options, name):
    """The model, the training rows that it did not learn, and the test rows."""
    rows = shuffled(options.data / name / "train.parquet", 0)
    test = shuffled(options.data / name / "test.parquet", "test")[:MOST_TEST_ROWS]
    return fitted(options, name, rows[:LABELS]), rows[LABELS:], test


def texts(rows):
    return [row.text for row in rows]


def labels(rows):
    return np.array([row.label for row in rows])


def review(options, name):
    model, _, test = split(options, name)
    with warnings.catch_warnings(action="ignore"):
        kept = ~model.needs_review(texts(test), 0.9)
    right = np.array(model.predict(texts(test))) == labels(test)
    on_kept = f"{right[kept].mean():.1%}" if kept.any() else "-"
    return f"accuracy {right.mean():.1%}; kept {kept.mean():.1%}, of which right {on_kept}"


def drift(options, name):
    """The off-topic rows are from the other nine sets."""
    model, rest, _ = split(options, name)
    others = [
        row
        for other in GROUPS["ten"]
        if other != name
        for row in shuffled(options.data / other / "train.parquet", 0)[:30]
    ]
    head, plain, chooser = model._head, model._head.without_adapter(), random.Random(0)
    documents = [(text,) for text in texts(rest[:1000] + others)]
    outputs = model._model.outputs(documents, {"head": head, "plain": plain})
    is_novel = plain.summary.novelty(outputs["plain"]) > 1
    usual, odd = range(len(documents) - len(others)), range(len(documents) - len(others), len(documents))

    def flagged(off_topic):
        file = chooser.choices(usual, k=FILE_ROWS - off_topic) + chooser.choices(odd, k=off_topic)
        predicted = expected_counts(head.description.task, outputs["head"].logits[file]).tolist()
        return compared(head, FILE_ROWS, int(is_novel[file].sum()), predicted)["drift"]

    false, true = (fmean(flagged(count) for _ in range(FILES)) for count in (0, FILE_ROWS // 5))
    novel = " and ".join(f"{is_novel[list(own)].float().mean():.0%}" for own in (usual, odd))
    return f"flags {false:.1%} of like files and {true:.1%} with a fifth off topic; novel texts {novel}"


def novelty(options, name):
    seen, rows = Counter(), shuffled(options.data / name / "train.parquet", 0)
    chosen = [row for row in rows if seen.update([row.label]) or seen[row.label] <= NEW_ROWS]
    # Held-out rows only scale the score, which changes no ranking.
    model = fitted(options, f"{name}-ten", chosen, **{"data.holdout": 0})
    inside = texts(shuffled(options.data / name / "test.parquet", "test"))
    outside = [
        row["text"]
        for row in parquet.read_table(options.data / name / "oos.parquet").to_pylist()
        if row["split"] == "test"
    ]
    return f"AUROC {roc_auc_score([0] * len(inside) + [1] * len(outside), model.novelty(inside + outside)):.4f}"


def new_class(options, name):
    """The added class is the one of middle size."""
    rows = shuffled(options.data / name / "train.parquet", 0)
    sizes = Counter(row.label for row in rows).most_common()
    added = sizes[len(sizes) // 2][0]
    without = [row for row in rows[:LABELS] if row.label != added]
    ten = [row for row in rows if row.label == added][:NEW_ROWS]
    grown = fitted(options, f"{name}-without", without, **{"data.holdout": 0}).update(texts(ten), [added] * NEW_ROWS)
    retrained = fitted(options, f"{name}-retrained", without + ten, **{"data.holdout": 0})
    whole = shuffled(options.data / name / "test.parquet", "test")
    f1 = [f1_score(labels(whole) == added, np.array(own.predict(texts(whole))) == added) for own in (grown, retrained)]
    return f"F1 of {added!r} {f1[0]:.1%} by update, {f1[1]:.1%} by retraining"


PARTS = {part.__name__: part for part in (review, drift, novelty, new_class)}


def parser_of(description, parts, models):
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("parts", nargs="+", choices=parts)
    parser.add_argument("--sets", nargs="+", default=GROUPS["ten"])
    parser.add_argument("--pretrained", default="auto")
    parser.add_argument("--models", type=Path, default=Path(models))
    return parser


def main():
    options = parser_of(__doc__, PARTS, "runs/after_training").parse_args()
    for name in options.sets:
        for part in options.parts:
            print(f"{name}, {part}: {PARTS[part](options, name)}", flush=True)


if __name__ == "__main__":
    main()
