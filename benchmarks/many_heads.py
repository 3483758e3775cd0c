"""Many heads trained in one run, against a run for each with a warm cache.

python benchmarks/many_heads.py DATA/imdb/train.parquet

Each label column says whether a review holds one of the words that are in about half of the reviews.
The joint run starts from a cold cache. `--separate` runs are timed, and their mean stands for all.
"""

import argparse
import random
import tempfile
from collections import Counter
from pathlib import Path
from statistics import fmean

import pyarrow
from pyarrow import parquet
from runs import train


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("reviews")
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--rows", type=int, default=1000)
    parser.add_argument("--heads", type=int, default=100)
    parser.add_argument("--separate", type=int, default=3)
    options = parser.parse_intermixed_args()
    texts = random.Random(0).sample(parquet.read_table(options.reviews)["text"].to_pylist(), options.rows)
    words = [set(filter(str.isalpha, text.lower().split())) for text in texts]
    counts = Counter(word for own in words for word in own)
    chosen = sorted(counts, key=lambda word: (abs(counts[word] - len(texts) / 2), word))[: options.heads]
    columns = {f"has_{word}": [word in own for own in words] for word in chosen}
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        parquet.write_table(pyarrow.table({"text": texts, **columns}), scratch / "rows.parquet")
        shared = [f"data.train={scratch / 'rows.parquet'}", f"cache={scratch / 'cache'}", *options.overrides]
        _, together = train(scratch / "together", *shared, f"data.label=[{','.join(columns)}]")
        shards = (scratch / "cache").glob("states/*/*.states")
        # A shard ends with the number of texts in it.
        encoded = sum(int.from_bytes(shard.read_bytes()[-8:], "little") for shard in shards)
        print(f"{len(columns)} heads together: {together.seconds:.0f} s, {together.megabytes:.0f} MB")
        print(f"texts encoded: {encoded:,}, of {len(set(texts)):,} different ones")
        alone = [
            train(scratch / own, *shared, f"data.label={own}")[1].seconds for own in list(columns)[: options.separate]
        ]
    print(f"one head alone: {', '.join(f'{seconds:.1f}' for seconds in alone)} s")
    print(f"together ÷ separate: {together.seconds / (fmean(alone) * len(columns)):.2f}")


if __name__ == "__main__":
    main()
