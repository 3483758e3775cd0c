"""The CPU time of one short text's explanation, beside that of its prediction in fp32, on one thread.

python benchmarks/explanation_cost.py MODEL DATA/suite/sst5/test.parquet [--exported MODEL.onnx]
"""

import argparse
import statistics
import time

import torch
from pyarrow import parquet

import branchfit
import branchfit_runtime


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("file", help="Parquet, with text")
    parser.add_argument("--exported")
    parser.add_argument("--rows", type=int, default=30)
    options = parser.parse_args()
    torch.set_num_threads(1)
    texts = parquet.read_table(options.file)["text"].to_pylist()[: options.rows]
    exact = branchfit.load(options.model, device="cpu", precision="fp32")
    usual = branchfit.load(options.model, device="cpu")
    calls = {"predict, fp32": lambda text: exact.predict([text]), "explain, fp32": exact.explain}
    calls["explain, auto"] = usual.explain
    if options.exported:
        calls["explain, runtime"] = branchfit_runtime.load(options.exported, threads=1).explain
    seconds: dict[str, list[float]] = {name: [] for name in calls}
    # In turn, so that all meet the same load. The first round only loads what is lazy.
    for text in [texts[0], *texts]:
        for name, call in calls.items():
            start = time.process_time()
            call(text)
            seconds[name].append(time.process_time() - start)
    print(f"{len(exact.labels)} labels, and a median of {statistics.median(len(text.split()) for text in texts)} words")
    for name, times in seconds.items():
        ratios = [spent / base for spent, base in zip(times[1:], seconds["predict, fp32"][1:], strict=True)]
        print(
            f"{name}: median {statistics.median(times[1:]) * 1000:.0f} ms, {statistics.median(ratios):.1f} times the "
            f"prediction ({min(ratios):.1f} to {max(ratios):.1f}); the first call took {times[0]:.1f} s"
        )


if __name__ == "__main__":
    main()
