"""Does the default precision keep fp32's answers? It exits with 1 if not.

python benchmarks/agreement.py MODEL DATA/imdb/test.parquet [--rows 3000] [--exported MODEL.onnx]

With --exported, the question is whether that file keeps the model's answers.
"""

import argparse
import random
import sys

import numpy as np
from pyarrow import parquet

import branchfit
import branchfit_runtime

LEAST_AGREEMENT, MOST_ACCURACY_GAP = 0.995, 0.002


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("file", help="Parquet, with text and label")
    parser.add_argument("--rows", type=int, default=3000)
    parser.add_argument("--precision", default="auto")
    parser.add_argument("--exported")
    options = parser.parse_args()
    rows = parquet.read_table(options.file).to_pylist()
    rows = random.Random(0).sample(rows, min(options.rows, len(rows)))
    texts, truth = [row["text"] for row in rows], np.array([str(row["label"]) for row in rows])
    fast, exact = (
        np.array(branchfit.load(options.model, precision=precision).predict(texts))
        for precision in (options.precision, "fp32")
    )
    agreement, accuracies = (fast == exact).mean(), [(labels == truth).mean() for labels in (fast, exact)]
    print(
        f"{agreement:.2%} of {len(rows):,} labels are equal; accuracy {accuracies[0]:.2%}, in fp32 {accuracies[1]:.2%}"
    )
    if options.exported:
        exported = np.array(branchfit_runtime.load(options.exported).predict(texts))
        print(f"the exported file gives {(exported == fast).mean():.2%} of the model's labels")
        sys.exit(bool((exported != fast).any()))
    sys.exit(bool(agreement < LEAST_AGREEMENT or np.ptp(accuracies) > MOST_ACCURACY_GAP + 1e-9))


if __name__ == "__main__":
    main()
