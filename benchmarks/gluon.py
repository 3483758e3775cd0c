"""The Gluon article's recipe on umich, with a random split and with repeats removed.

python benchmarks/gluon.py DATA/umich/train.parquet
"""

import random
import sys
import tempfile
from pathlib import Path

import pyarrow
from pyarrow import parquet
from runs import train

# The article scores 3,216 sentences, and the labelled file has 7,086.
TEST_SHARE = 3216 / 7086


def main() -> None:
    rows = parquet.read_table(sys.argv[1]).to_pylist()
    distinct = list({" ".join(row["text"].split()).casefold(): row for row in rows}.values())
    for title, chosen in (("random split", rows), ("repeats removed", distinct)):
        shuffled, tested = random.Random(0).sample(chosen, len(chosen)), round(TEST_SHARE * len(chosen))
        with tempfile.TemporaryDirectory() as scratch:
            files = []
            for role, own in (("test", shuffled[:tested]), ("train", shuffled[tested:])):
                parquet.write_table(pyarrow.Table.from_pylist(own), path := Path(scratch) / f"{role}.parquet")
                files.append(f"data.{role}={path}")
            metrics, _ = train(Path(scratch) / "run", "experiment=gluon", "data.holdout=0", *files)
        ours, tfidf = (round((1 - metrics[f"{prefix}test/accuracy"]) * tested) for prefix in ("", "tfidf/"))
        print(f"{title}: {ours} errors in {tested:,} ({metrics['test/accuracy']:.1%} right); TF-IDF makes {tfidf}")


if __name__ == "__main__":
    main()
