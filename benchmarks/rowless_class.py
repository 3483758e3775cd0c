"""How well a class that is named and has no row is found, and what it takes from the other classes.

    python benchmarks/rowless_class.py DATA

For each set, two classes are drawn. Each in turn is left out of 120 labelled rows, and kept in `classes` with no
description. The model is scored on up to 100 test rows of that class, and 300 of the others.
"""

import argparse
import random
from pathlib import Path

from pyarrow import parquet

import branchfit

SETS = ("suite/ag_news", "suite/emotion", "suite/trec6", "goemotions")
LABELLED_ROWS = 120
CLASSES_A_SET = 2
ROWS_OF_THE_CLASS = 100
ROWS_OF_THE_OTHERS = 300


def read(path, draw):
    table = parquet.read_table(path)
    rows = list(zip(table["text"].to_pylist(), table["label"].to_pylist(), strict=True))
    draw.shuffle(rows)
    return rows


def classes_in(cell):
    return cell if isinstance(cell, list) else [cell]


def share_given(model, name, texts):
    return sum(name in classes_in(answer) for answer in model.predict(texts)) / len(texts)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--sets", nargs="+", default=SETS)
    options = parser.parse_args()
    for folder in options.sets:
        draw = random.Random(0)
        train = read(options.data / folder / "train.parquet", draw)
        test = read(options.data / folder / "test.parquet", draw)
        classes = sorted({name for _, cell in train for name in classes_in(cell)})
        for name in draw.sample(classes, CLASSES_A_SET):
            rows = [(text, cell) for text, cell in train if name not in classes_in(cell)][:LABELLED_ROWS]
            named = sorted({name, *(label for _, cell in rows for label in classes_in(cell))})
            model = branchfit.fit(*zip(*rows, strict=True), named, settings={"baselines": [], "schedule": "head_only"})
            of_the_class = [text for text, cell in test if name in classes_in(cell)][:ROWS_OF_THE_CLASS]
            others = [text for text, cell in test if name not in classes_in(cell)][:ROWS_OF_THE_OTHERS]
            print(
                f"{folder}, {name}: finds {share_given(model, name, of_the_class):.0%} of {len(of_the_class)} rows, "
                f"and takes {share_given(model, name, others):.1%} of the others",
                flush=True,
            )


if __name__ == "__main__":
    main()
