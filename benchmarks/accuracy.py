"""A classifier's test scores over several seeds, beside the baselines', with each run's time and memory.

python benchmarks/accuracy.py DATA/imdb --seeds 5 data.sample=1000 data.test_sample=3000 head=concat

The folder holds train.parquet and test.parquet. Training rows that also stand in test are left out.
"""

import argparse
import tempfile
from pathlib import Path
from statistics import fmean, stdev

from runs import train

SCORES = ("accuracy", "micro_f1", "macro_f1", "average_precision", "calibration_error")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--out", type=Path, help="keep the runs here, and resume them")
    options = parser.parse_intermixed_args()
    test = options.folder / "test.parquet"
    data = [f"data.train={options.folder / 'train.parquet'}", f"data.test={test}", f"data.exclude={test}"]
    results = []
    with tempfile.TemporaryDirectory() as scratch:
        for seed in range(options.seeds):
            metrics, cost = train(
                Path(options.out or scratch) / f"seed-{seed}", *data, f"seed={seed}", *options.overrides
            )
            results.append(metrics)
            print(
                f"seed {seed}: accuracy {metrics['test/accuracy']:.2%}, {cost.seconds:.0f} s, {cost.megabytes:.0f} MB"
            )
    for key in (f"{prefix}test/{name}" for name in SCORES for prefix in ("", "tfidf/", "mean_pool/")):
        if values := [metrics[key] for metrics in results if key in metrics]:
            print(f"{key}: {fmean(values):.2%}" + (f", standard deviation {stdev(values):.2%}" if values[1:] else ""))


if __name__ == "__main__":
    main()
