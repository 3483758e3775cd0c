"""Write the texts of IMDB's first five samples of 1,000 labels, without their labels.

    python benchmarks/sampled_texts.py DATA/imdb texts.parquet

As `data.unlabelled` they cost no encoding beyond what those samples need. The folder holds train.parquet and
test.parquet, and no text that repeats a test row is written.
"""

import argparse
from pathlib import Path

import pyarrow
from pyarrow import parquet

from branchfit.core.planning.head_plans import HeadPlans
from branchfit.data.inputs import Inputs
from branchfit.settings.compose import compose_settings


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("out", type=Path)
    options = parser.parse_args()
    files = [f"data.train={options.folder / 'train.parquet'}", f"data.exclude={options.folder / 'test.parquet'}"]
    texts: list[str] = []
    for seed in range(5):
        settings = compose_settings([*files, "data.sample=1000", f"seed={seed}"])
        texts += [text for (text,) in HeadPlans(settings, Inputs(settings.data, ("train", "exclude"))).documents]
    parquet.write_table(pyarrow.table({"text": list(dict.fromkeys(texts))}), options.out)


if __name__ == "__main__":
    main()
