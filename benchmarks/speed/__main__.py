"""BranchFiT beside its peers, in turn, on the same texts, models and threads.

    benchmarks/peers_env.sh PEERS
    python benchmarks/speed DATA/imdb/train.parquet PEERS/bin/python [--only WORK...] [--device cuda]

Each timing is a new process. docs/speed.md gives the method. It exits with 1 if a target is missed.
"""

import argparse
import os
import sys
import tempfile
from pathlib import Path

import torch
from lstm import LSTM_WORKS, WORKS, LstmBench
from transformer import TRANSFORMER_WORKS, TransformerBench

EVERYTHING = [*TRANSFORMER_WORKS, *LSTM_WORKS]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("reviews", type=Path, help="a Parquet file with text and label, beside test.parquet")
    parser.add_argument("python", help="of the environment that has the peers")
    parser.add_argument("--short-texts", type=Path, help="likewise; DATA/suite/emotion/train.parquet by default")
    parser.add_argument("--only", nargs="+", choices=EVERYTHING, default=EVERYTHING)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--batch", type=int, default=0, help="fastai's, for predicting; the best by default")
    parser.add_argument("--share", type=float, default=1, help="of each work's reviews, for a quick look")
    parser.add_argument("--whole", action="store_true", help="run every epoch, rather than multiply one")
    parser.add_argument("--keep", type=Path, help="a folder that keeps the models between calls")
    options = parser.parse_args()
    options.short_texts = options.short_texts or options.reviews.resolve().parents[1] / "suite/emotion/train.parquet"
    torch.set_num_threads(options.threads)
    # Or a side whose install has no bytecode would compile its source in every timed start.
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    with tempfile.TemporaryDirectory() as scratch:
        (folder := options.keep or Path(scratch)).mkdir(parents=True, exist_ok=True)
        missed = []
        if chosen := [name for name in options.only if name in TRANSFORMER_WORKS]:
            transformer = TransformerBench(options, folder.resolve())
            missed += [name for name in chosen if not getattr(transformer, name)()]
        if chosen := [name for name in options.only if name in LSTM_WORKS]:
            lstm = LstmBench(options, folder.resolve())
            missed += [name for name in chosen if not (lstm.compare(name) if name in WORKS else getattr(lstm, name)())]
    sys.exit(f"Missed: {', '.join(missed)}" if missed else 0)


if __name__ == "__main__":
    main()
