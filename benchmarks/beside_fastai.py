"""The AWD-LSTM's speed beside fastai's, in turn, on the same reviews and threads.

    benchmarks/peers_env.sh PEERS
    python -m benchmarks beside_fastai DATA PEERS/bin/python [--only WORK...] [--device cuda]

Each timing is a new process. docs/speed.md gives the method.
"""

import argparse
import random
from collections.abc import Iterator

from pyarrow import parquet

from benchmarks.common.options import parser_of
from benchmarks.common.tables import print_table
from benchmarks.sides.rounds import Result, Sides, add_round_options, sides_of, speed_up
from branchfit.features.compute import Compute

REVIEWS = {"predict_many": 1000, "predict_one": 12, "head_only": 1000, "language_model": 2000, "gradual": 144}
CORPUS_REVIEWS = 6000
TRAINING_BATCH = 24
COLUMNS = ("work", "reviews", "fastai in", "our seconds", "fastai's", "times as fast", "our share of its memory")


def prepare(options: argparse.Namespace, sides: Sides) -> None:
    rows = parquet.read_table(options.data / "imdb/train.parquet").to_pylist()
    rows = random.Random(0).sample(rows, min(CORPUS_REVIEWS, len(rows)))
    sides.write_rows("reviews", [row["text"] for row in rows], [row["label"] for row in rows])
    for side in ("branchfit", "fastai"):
        sides.run(side, work="prepare", reviews=len(rows))


def compare(options: argparse.Namespace, sides: Sides, work: str) -> Iterator[list[object]]:
    # A language model takes a fixed number of steps, and needs the text for them.
    reviews = REVIEWS[work] if work == "language_model" else max(2, round(REVIEWS[work] * options.share))
    if work == "gradual" or (work == "head_only" and options.share < 1):
        # fastai drops a last batch that is not full, and we fill it.
        reviews += -reviews % TRAINING_BATCH
    # A CPU that lacks bf16 would only emulate it.
    peers = {precision: [] for precision in ("fp32", Compute.choose(options.device).precision)}
    ours = []
    for _ in range(options.rounds):
        ours.append(sides.run("branchfit", work=work, reviews=reviews))
        for precision, rounds in peers.items():
            rounds.append(sides.run("fastai", work=work, reviews=reviews, precision=precision))
    for precision, theirs in peers.items():
        our, their = map(Result.median_of, (ours, theirs))
        ratio = speed_up([result.seconds for result in ours], [result.seconds for result in theirs])
        memory = f"{our.megabytes / their.megabytes:.2f}"
        yield [work, reviews, precision, f"{our.seconds:.4g}", f"{their.seconds:.4g}", ratio, memory]


def main() -> None:
    parser = parser_of(__doc__)
    add_round_options(parser)
    parser.add_argument("--only", nargs="+", choices=REVIEWS, default=list(REVIEWS))
    parser.add_argument("--batch", type=int, default=128, help="fastai's, for predicting")
    parser.add_argument("--whole", action="store_true", help="run every epoch, rather than multiply one")
    parser.add_argument("--small", action="store_true", help="a tiny LSTM on both sides, to check that it runs")
    options = parser.parse_args()
    with sides_of(options, batch=options.batch, whole=options.whole, small=options.small) as sides:
        prepare(options, sides)
        print_table(COLUMNS, (cells for work in options.only for cells in compare(options, sides, work)))
