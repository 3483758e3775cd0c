"""A model from `fit` beside sentence-transformers, ONNX Runtime and OpenVINO, which only embed.

    benchmarks/peers_env.sh PEERS
    python -m benchmarks beside_engines DATA PEERS/bin/python

All run the same encoder, in turn, on short texts from `emotion` and on IMDB's reviews. Each timing is a new process.
"Labels kept" compares a logistic regression's labels on a peer's vectors with those on sentence-transformers' in fp32.
"""

import argparse
import random
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from pyarrow import parquet
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import normalize

from benchmarks.common.commands import branchfit
from benchmarks.common.options import parser_of
from benchmarks.common.tables import print_table
from benchmarks.sides.rounds import Result, Sides, add_round_options, sides_of, speed_up
from benchmarks.suite.cells import MINILM, Row, draw, shuffled, write_rows
from branchfit.nn.kernels.bf16 import has_bf16
from branchfit.store.encoder import find_encoder

SHORT_TEXTS = 1500
REVIEWS = 256
HEAD_ROWS = 500
# sentence-transformers drops what is past 256 tokens, so both sides get reviews that end sooner.
REVIEW_TOKENS = 250
OURS = ("BranchFiT", "auto")
USUAL = ("sentence-transformers", "fp32")
ENGINES = [("ONNX Runtime", "fp32"), ("ONNX Runtime", "int8"), ("OpenVINO", "default")]
COLUMNS = ("texts", "side", "texts a second", "we are times as fast", "ms for one", "times as fast", "labels kept")


def compare(sides: Sides, rounds: int, kind: str, rows: list[Row], peers: list[tuple[str, str]]) -> Iterator[list[str]]:
    sides.write_rows(kind, [row.text for row in rows])
    results = {side: [] for side in (OURS, *peers)}
    vectors = {}
    for _ in range(rounds):
        results[OURS].append(sides.run("branchfit", work="transformer", texts=kind, reviews=len(rows)))
        for name, precision in peers:
            result = sides.run("engines", work=name, precision=precision, texts=kind, reviews=len(rows))
            results[name, precision].append(result)
            vectors[name, precision] = normalize(np.load(sides.folder / "vectors.npy"))
    head = LogisticRegression(C=10, max_iter=1000)
    head.fit(vectors[USUAL][:HEAD_ROWS], [row.label for row in rows[:HEAD_ROWS]])
    exact = head.predict(vectors[USUAL])
    for side, theirs in results.items():
        in_bulk, for_one = (
            speed_up([getattr(result, name) for result in results[OURS]], [getattr(result, name) for result in theirs])
            for name in ("seconds", "one_text")
        )
        middle = Result.median_of(theirs)
        kept = f"{np.mean(head.predict(vectors[side]) == exact):.1%}" if side in vectors else ""
        rate = f"{len(rows) / middle.seconds:.4g}"
        yield [kind, ", ".join(side), rate, in_bulk, f"{1000 * middle.one_text:.1f}", for_one, kept]


def cut_reviews(options: argparse.Namespace, model: Path) -> list[Row]:
    tokenizer = find_encoder(model).tokenizer
    everything = parquet.read_table(options.data / "imdb/train.parquet").to_pylist()
    rows = []
    for row in random.Random(0).sample(everything, round(REVIEWS * options.share)):
        end = max(span.end or 0 for span in tokenizer.spans((row["text"],))[:REVIEW_TOKENS])
        rows.append(Row(row["text"][:end], row["label"]))
    return rows


def measurements(options: argparse.Namespace, sides: Sides) -> Iterator[list[str]]:
    emotion = options.data / "suite/emotion"
    model = sides.folder / "transformer"
    labelled = write_rows(sides.folder / "labelled.parquet", draw(emotion, "few", 0, "test").labelled)
    settings = [f"pretrained=hf:{options.encoder}", f"trainer.accelerator={options.device}", "baselines=[]"]
    branchfit("fit", labelled, "--out", model, *settings)
    peers = [USUAL]
    if options.device == "cpu":
        sides.run("engines", work="prepare")
        # A CPU that lacks bf16 would only emulate it.
        peers += [("sentence-transformers", "bf16")] * has_bf16() + ENGINES
    short_texts = shuffled(emotion / "train.parquet", 0)[: round(SHORT_TEXTS * options.share)]
    yield from compare(sides, options.rounds, "short", short_texts, peers)
    yield from compare(sides, options.rounds, "reviews", cut_reviews(options, model), [USUAL])


def main() -> None:
    parser = parser_of(__doc__)
    add_round_options(parser)
    parser.add_argument("--encoder", default=MINILM)
    options = parser.parse_args()
    with sides_of(options, encoder=options.encoder) as sides:
        print_table(COLUMNS, measurements(options, sides))
