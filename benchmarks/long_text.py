"""The time and the peak memory of classifying or explaining one text, as it grows to the stated limit.

python benchmarks/long_text.py DATA/imdb/unsupervised.parquet MODEL
python benchmarks/long_text.py DATA/imdb/unsupervised.parquet MODEL --explain --characters 10000 100000
"""

import argparse
import json
import tempfile
from pathlib import Path

from pyarrow import parquet
from runs import branchfit

LIMIT = 10_000_000


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("texts")
    parser.add_argument("model")
    parser.add_argument("--characters", type=int, nargs="+", default=[LIMIT // 100, LIMIT])
    parser.add_argument("--explain", action="store_true")
    options = parser.parse_args()
    joined = " ".join(parquet.read_table(options.texts, columns=["text"])["text"].to_pylist())
    with tempfile.TemporaryDirectory() as scratch:
        for characters in options.characters:
            (path := Path(scratch) / "text.jsonl").write_text(json.dumps({"text": (text := joined[:characters])}))
            if options.explain:
                cost = branchfit("explain", options.model, "-", standard_input=text)
            else:
                cost = branchfit("predict", options.model, path)
            print(f"{len(text):,} characters: {cost.seconds:.0f} s, {cost.megabytes:,.0f} MB", flush=True)


if __name__ == "__main__":
    main()
