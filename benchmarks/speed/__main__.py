"""BranchFiT beside fastai and sentence-transformers, in turn, on the same reviews, model sizes and threads.

    benchmarks/peers_env.sh PEERS
    python benchmarks/speed DATA/imdb/train.parquet PEERS/bin/python [--only WORK...] [--device cuda]

Each timing is a new process. docs/speed.md gives the method. It exits with 1 if a target is missed.
"""

import argparse
import json
import random
import subprocess
import sys
import tempfile
from dataclasses import asdict, replace
from pathlib import Path
from statistics import fmean, median
from typing import NamedTuple

import torch
from job import HEAD_EPOCHS, VOCABULARY, Job
from peak import peaks
from pyarrow import parquet

from branchfit.features.compute import Compute
from branchfit.inference.model import Model

HERE = Path(__file__).resolve().parent
sys.path.append(str(HERE.parent))
from runs import measure, train  # noqa: E402

LSTM_OPERATIONS = 8 * (1152 * (400 + 1152) + 1152 * (1152 + 1152) + 400 * (1152 + 400))
"""For one token, forwards."""
GPU_LM_TARGET, GPU_HEAD_SECONDS = 1.5, 5
FASTAI_BATCHES, REVIEWS_TO_CHOOSE_A_BATCH, CORPUS_REVIEWS = (32, 64, 128), 256, 6000


class Work(NamedTuple):
    peer: str
    reviews: int
    target: float
    operations: float
    """In matrix products, for each token that the work reads once."""
    frozen: bool


WORKS = {
    "predict_many": Work("fastai", 1000, 5, LSTM_OPERATIONS, frozen=True),
    "predict_one": Work("fastai", 12, 8, LSTM_OPERATIONS, frozen=True),
    "head_only": Work("fastai", 1000, 20, LSTM_OPERATIONS, frozen=True),
    "language_model": Work("fastai", 2000, 2, 3 * (LSTM_OPERATIONS + 2 * 400 * VOCABULARY), frozen=False),
    # Forwards in 13 epochs. Backwards through a twelfth of the weights, then two thirds, then ten times all.
    "gradual": Work("fastai", 144, 1.8, (13 + 2 * 10.7) * LSTM_OPERATIONS, frozen=False),
    # Twelve blocks of width 384, and attention over about 330 tokens.
    "hub": Work("sentence_transformers", 128, 1.5, 12 * (24 * 384**2 + 4 * 384 * 330), frozen=False),
}
EVERYTHING = [*WORKS, "start_up", "accuracy"]


class Result(NamedTuple):
    seconds: float
    tokens: int
    megabytes: float


class Bench:
    def __init__(self, options: argparse.Namespace, folder: Path) -> None:
        self._options, self._folder = options, folder
        self._job = Job("", str(folder), 0, options.device, options.threads, "auto", options.batch, options.whole)
        if not (folder / "fastai-vocabulary.pkl").exists():
            rows = random.Random(0).sample(parquet.read_table(options.reviews).to_pylist(), CORPUS_REVIEWS)
            for name, own in (("corpus", rows), ("reviews", rows[:1000])):
                columns = [[row[column] for row in own] for column in ("text", "label")]
                (folder / f"{name}.json").write_text(json.dumps(columns))
            for side in ("branchfit", "fastai"):
                self.run(side, work="prepare", reviews=CORPUS_REVIEWS)
        compute = Compute.choose(options.device)
        self._precisions = {False: compute.precision, True: Model(folder / "full", compute).compute.precision}
        self._peaks = peaks(options.device, {"fp32", *self._precisions.values()})
        print("Peak:", ", ".join(f"{name} {rate / 1e9:,.0f}" for name, rate in self._peaks.items()), "G operations/s")

    def run(self, side: str, **changes: object) -> Result:
        python = sys.executable if side == "branchfit" else self._options.python
        cost = measure(python, HERE / f"with_{side}.py", json.dumps(asdict(replace(self._job, **changes))))
        return Result(**{"megabytes": cost.megabytes} | json.loads((self._folder / "timing.json").read_bytes()))

    def _choose_batch(self) -> None:
        job = {"work": "predict_many", "reviews": REVIEWS_TO_CHOOSE_A_BATCH, "precision": "fp32"}
        seconds = {batch: self.run("fastai", batch=batch, **job).seconds for batch in FASTAI_BATCHES}
        self._job.batch = min(seconds, key=seconds.__getitem__)
        print("fastai's batches:", ", ".join(f"{batch}: {took:.1f} s" for batch, took in seconds.items()), flush=True)

    def compare(self, name: str) -> bool:
        work, options = WORKS[name], self._options
        if (options.device, name) == ("cuda", "language_model"):
            work = work._replace(target=GPU_LM_TARGET)
        if name == "predict_many" and not self._job.batch:
            self._choose_batch()
        if name == "hub" and not (self._folder / "cut.json").exists():
            self.run("branchfit", work="prepare_hub", reviews=work.reviews)
        sides = [("branchfit", "auto"), (work.peer, "fp32")]
        # A CPU that lacks bf16 would only emulate it.
        if work.peer == "fastai" and self._precisions[False] != "fp32":
            sides.append((work.peer, self._precisions[False]))
        job = {"work": name, "reviews": max(2, round(work.reviews * options.share))}
        if name == "gradual" or (name == "head_only" and options.share < 1):
            # fastai drops a last batch that is not full, and we fill it.
            job["reviews"] += -job["reviews"] % 24
        rounds = [
            [self.run(side, precision=precision, **job) for side, precision in sides] for _ in range(options.rounds)
        ]
        runs = list(zip(*rounds, strict=True))
        ours, *peers = (Result(*map(median, zip(*own, strict=True))) for own in runs)
        precision = self._precisions[work.frozen]
        least = ours.tokens * work.operations / self._peaks[precision]
        print(f"\n{name}, {job['reviews']:,} reviews")
        print(f"  branchfit {precision}: {_shown(ours)}, {least / ours.seconds:.0%} of the peak")
        ratios = []
        for (side, precision), peer, own in zip(sides[1:], peers, runs[1:], strict=True):
            each = sorted(theirs.seconds / mine.seconds for mine, theirs in zip(runs[0], own, strict=True))
            ratios.append(median(each))
            print(f"  {side} {precision}: {_shown(peer)}")
            print(
                f"  {median(each):.2f} times as fast ({each[0]:.2f} to {each[-1]:.2f}), target {work.target}, "
                f"{peer.seconds / least:.1f} at the peak; {ours.megabytes / peer.megabytes:.2f} of the memory",
                flush=True,
            )
        if (options.device, name) == ("cuda", "head_only"):
            return ours.seconds <= GPU_HEAD_SECONDS
        return ratios[-1 if options.device == "cuda" else 0] >= work.target and (
            work.peer != "fastai" or ours.megabytes <= peers[0].megabytes
        )

    def accuracy(self) -> bool:
        """On the bundled encoder: the timed head-only recipe against the article's in fp32, and int8 against fp32."""
        options, test = self._options, self._options.reviews.with_name("test.parquet")
        shared = [f"data.train={options.reviews}", f"data.test={test}", f"data.exclude={test}", "data.sample=1000"]
        shared += ["data.test_sample=3000", "data.holdout=0", "baselines=[]", "save.report=false"]
        shared += [f"trainer.accelerator={options.device}", f"trainer.threads={options.threads}"]
        recipes = {
            "article": ["experiment=article_head_only", "trainer.precision=fp32"],
            "cached": [f"schedule.epochs={HEAD_EPOCHS}"],
            "default": [],
        }
        print("\naccuracy")
        means = {}
        for name, own in recipes.items():
            runs = [train(self._folder / f"{name}-{n}", *shared, *own, f"seed={n}") for n in range(options.rounds)]
            means[name] = fmean(scores := [metrics["test/accuracy"] for metrics, _ in runs])
            print(f"  {name}: {means[name]:.2%} ({', '.join(f'{score:.2%}' for score in scores)})", flush=True)
        agrees = not subprocess.call([sys.executable, HERE.parent / "agreement.py", self._folder / "default-0", test])
        return agrees and means["cached"] >= means["article"] - 0.002

    def start_up(self) -> bool:
        (line := self._folder / "line.txt").write_text("A warm and funny film.\n")
        commands = {
            "branchfit --help": ["-m", "branchfit", "--help"],
            "import torch": ["-c", "import torch"],
            "a cold predict": ["-m", "branchfit", "predict", self._folder / "bundled", line],
            "a cold predict, full size": ["-m", "branchfit", "predict", self._folder / "full", line],
        }
        rounds = [[measure(sys.executable, *words).seconds for words in commands.values()] for _ in range(7)]
        print("\nstart_up")
        for title, own in zip(commands, zip(*rounds, strict=True), strict=True):
            print(f"  {title}: {median(own):.2f} s ({min(own):.2f} to {max(own):.2f})")
        for_help, for_torch, for_predict, _ = map(median, zip(*rounds, strict=True))
        return for_help <= 0.3 and for_predict - for_torch <= 1


def _shown(result: Result) -> str:
    tokens = f", {result.tokens:,.0f} tokens" if result.tokens else ""
    return f"{result.seconds:.4g} s, {result.megabytes:,.0f} MB{tokens}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("reviews", type=Path, help="a Parquet file with text and label, beside test.parquet")
    parser.add_argument("python", help="of the environment that has the peers")
    parser.add_argument("--only", nargs="+", choices=EVERYTHING, default=EVERYTHING)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--batch", type=int, default=0, help="fastai's, for predicting; the best by default")
    parser.add_argument("--share", type=float, default=1, help="of each work's reviews, for a quick look")
    parser.add_argument("--whole", action="store_true", help="run every epoch, rather than multiply one")
    parser.add_argument("--keep", type=Path, help="a folder that keeps the models between calls")
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    with tempfile.TemporaryDirectory() as scratch:
        (folder := options.keep or Path(scratch)).mkdir(parents=True, exist_ok=True)
        bench = Bench(options, folder.resolve())
        missed = [
            name for name in options.only if not (bench.compare(name) if name in WORKS else getattr(bench, name)())
        ]
    sys.exit(f"Missed: {', '.join(missed)}" if missed else 0)


if __name__ == "__main__":
    main()
