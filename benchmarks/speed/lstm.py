"""The works on an AWD-LSTM, beside fastai."""

import argparse
import json
import random
import subprocess
import sys
from pathlib import Path
from statistics import fmean, median
from typing import NamedTuple

from job import HEAD_EPOCHS, VOCABULARY
from peak import peaks
from pyarrow import parquet
from sides import HERE, Ratio, Result, Sides, measure, train

from branchfit.features.compute import Compute
from branchfit.inference.model import Model

LSTM_OPERATIONS = 8 * (1152 * (400 + 1152) + 1152 * (1152 + 1152) + 400 * (1152 + 400))
"""For one token, forwards."""
GPU_LM_TARGET, GPU_HEAD_SECONDS = 1.5, 5
FASTAI_BATCHES, REVIEWS_TO_CHOOSE_A_BATCH, CORPUS_REVIEWS = (32, 64, 128), 256, 6000


class Work(NamedTuple):
    reviews: int
    target: float
    operations: float
    """In matrix products, for each token that the work reads once."""
    frozen: bool


WORKS = {
    "predict_many": Work(1000, 5, LSTM_OPERATIONS, frozen=True),
    "predict_one": Work(12, 6, LSTM_OPERATIONS, frozen=True),
    "head_only": Work(1000, 20, LSTM_OPERATIONS, frozen=True),
    "language_model": Work(2000, 2, 3 * (LSTM_OPERATIONS + 2 * 400 * VOCABULARY), frozen=False),
    # Forwards in 13 epochs. Backwards through a twelfth of the weights, then two thirds, then ten times all.
    "gradual": Work(144, 1.8, (13 + 2 * 10.7) * LSTM_OPERATIONS, frozen=False),
}
LSTM_WORKS = [*WORKS, "start_up", "accuracy"]


class LstmBench(Sides):
    def __init__(self, options: argparse.Namespace, folder: Path) -> None:
        super().__init__(options, folder)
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
        sides = [("branchfit", "auto"), ("fastai", "fp32")]
        # A CPU that lacks bf16 would only emulate it.
        if self._precisions[False] != "fp32":
            sides.append(("fastai", self._precisions[False]))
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
            ratio = Ratio.of([mine.seconds for mine in runs[0]], [theirs.seconds for theirs in own])
            ratios.append(ratio.middle)
            print(f"  {side} {precision}: {_shown(peer)}")
            print(
                f"  {ratio}, target {work.target}, "
                f"{peer.seconds / least:.1f} at the peak; {ours.megabytes / peer.megabytes:.2f} of the memory",
                flush=True,
            )
        if (options.device, name) == ("cuda", "head_only"):
            return ours.seconds <= GPU_HEAD_SECONDS
        return ratios[-1 if options.device == "cuda" else 0] >= work.target and ours.megabytes <= peers[0].megabytes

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
        return for_help <= 0.3 and for_predict - for_torch <= 0.5


def _shown(result: Result) -> str:
    tokens = f", {result.tokens:,.0f} tokens" if result.tokens else ""
    return f"{result.seconds:.4g} s, {result.megabytes:,.0f} MB{tokens}"
