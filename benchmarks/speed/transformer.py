"""The works on a small transformer: predicting beside the usual engines, a cold start, and whole fits."""

import argparse
import csv
import json
import os
import random
import sys
import tempfile
from pathlib import Path
from statistics import median

import numpy as np
import pyarrow
import torch
from huggingface_hub import snapshot_download
from job import HUB_MODEL
from peak import peaks
from pyarrow import parquet
from sides import HERE, Ratio, Result, Sides, measure
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import normalize

from branchfit.features.compute import Compute
from branchfit.inference.model import Model
from branchfit.nn.kernels.bf16 import bf16_is_faster, has_bf16

TRANSFORMER_WORKS = ("short_texts", "reviews", "cold_predict", "fit_head", "fit_adapter")
SHORT_TEXTS, REVIEWS, HEAD_ROWS, LABELS_A_CLASS = 1500, 256, 500, 64
LEAST_AGREEMENT = 0.995
# sentence-transformers drops what is past 256 tokens, so both sides get reviews that end sooner.
REVIEW_TOKENS = 250
LAYERS, WIDTH = 6, 384
DEFAULT_PEER = ("sentence-transformers", "fp32")

Side = tuple[str, str]
"""A name and a precision."""


class TransformerBench(Sides):
    def __init__(self, options: argparse.Namespace, folder: Path) -> None:
        super().__init__(options, folder)
        self._rows = parquet.read_table(options.short_texts, columns=["text", "label"]).to_pylist()
        random.Random(0).shuffle(self._rows)
        self._model = folder / "transformer"
        if not (self._model / "metrics.json").exists():
            snapshot_download(HUB_MODEL, allow_patterns=["*.json", "*.txt", "model.safetensors"])
            self._fit(self._file("few", self._of_each_class(8)), self._model, f"trainer.accelerator={options.device}")
        self._opened = Model(self._model, Compute.choose(options.device))
        self._ours = ("branchfit", self._opened.compute.precision)
        self._has_amx = options.device == "cpu" and torch.cpu._is_amx_tile_supported()

    def short_texts(self) -> bool:
        """Our model has an adapter and a hybrid head, as `fit` makes it."""
        rows, sides = self._rows[: round(SHORT_TEXTS * self._options.share)], [DEFAULT_PEER]
        self._write("short", [row["text"] for row in rows])
        if self._options.device == "cpu":
            self.run("encoders", work="prepare")
            # A CPU that lacks bf16 would only emulate it.
            sides += [("sentence-transformers", "bf16")] * has_bf16()
            sides += [("ONNX Runtime", "fp32"), ("ONNX Runtime", "int8"), ("OpenVINO", "default")]
        rounds, vectors = self._in_turn("short", len(rows), sides)
        head = LogisticRegression(C=10, max_iter=1000)
        head.fit(vectors[DEFAULT_PEER][:HEAD_ROWS], [row["label"] for row in rows[:HEAD_ROWS]])
        exact = head.predict(vectors[DEFAULT_PEER])
        kept = {side: float(np.mean(head.predict(own) == exact)) for side, own in vectors.items()}
        self._show("short_texts", len(rows), rounds, kept)
        rivals, met = [side for side in sides if kept[side] >= LEAST_AGREEMENT], []
        for name, title, target in (("seconds", "in bulk", 1.25), ("one_text", "one text", 1)):
            times = {side: [getattr(result, name) for result in own] for side, own in rounds.items()}
            fastest = min(rivals, key=lambda side, times=times: median(times[side]))
            met.append(_judged(f"{title}, beside {' '.join(fastest)}", times[self._ours], times[fastest], target))
        return all([*met, self._beats_default(rounds)])

    def reviews(self) -> bool:
        everything = parquet.read_table(self._options.reviews)["text"].to_pylist()
        texts = random.Random(0).sample(everything, round(REVIEWS * self._options.share))
        spans = (self._opened.tokenizer.spans((text,))[:REVIEW_TOKENS] for text in texts)
        self._write("cut", [text[: max(span.end or 0 for span in own)] for text, own in zip(texts, spans, strict=True)])
        rounds, _ = self._in_turn("cut", len(texts), [DEFAULT_PEER])
        self._show("reviews", len(texts), rounds, {})
        return self._beats_default(rounds)

    def cold_predict(self) -> bool:
        (line := self._folder / "line.txt").write_text("A warm and funny film.\n")
        commands = ["-c", "import torch"], ["-m", "branchfit", "predict", self._model, line]
        rounds = [[measure(sys.executable, *words).seconds for words in commands] for _ in range(9)]
        alone, ours = map(median, zip(*rounds, strict=True))
        print(f"\ncold_predict\n  {ours:.2f} s, and import torch {alone:.2f} s: {ours - alone:.2f} s more, target 0.5")
        return ours - alone <= 0.5

    def fit_head(self) -> bool:
        rows = self._file("rows", self._rows[:HEAD_ROWS])
        script = self._options.python, HERE / "plain_script.py", HUB_MODEL, rows
        # Untimed, so that both sides start with their bytecode written.
        self._fresh_fit(rows, ["schedule=head_only"])
        measure(*script)
        return self._whole_fits("fit_head", rows, ["schedule=head_only"], script, 1.25)

    def fit_adapter(self) -> bool:
        chosen, folder = self._of_each_class(LABELS_A_CLASS), self._folder
        # SetFit's script ends by scoring some rows: as few as it takes.
        for name, own in (("sample", chosen), ("scored", chosen[:2])):
            parquet.write_table(pyarrow.Table.from_pylist(own), folder / f"{name}.parquet")
        files = folder / "sample.parquet", folder / "scored.parquet"
        setfit = self._options.python, HERE.parent / "with_setfit.py", HUB_MODEL, *files, 0, folder / "setfit.json"
        return self._whole_fits("fit_adapter", files[0], [], setfit, 5)

    def _whole_fits(self, name: str, rows: Path, settings: list[str], peer: tuple[object, ...], target: float) -> bool:
        os.environ["OMP_NUM_THREADS"] = str(self._options.threads)
        ours, theirs = [], []
        for _ in range(self._options.rounds):
            ours.append(self._fresh_fit(rows, settings))
            theirs.append(measure(*peer).seconds)
        print(f"\n{name}\n  branchfit: {median(ours):.1f} s; the peer: {median(theirs):.1f} s")
        return _judged("the whole command", ours, theirs, target)

    def _fresh_fit(self, rows: Path, settings: list[str]) -> float:
        with tempfile.TemporaryDirectory() as scratch:
            # A cache with the encoder, as the peer's has, and with none of these texts' states.
            (cache := Path(scratch) / "cache").mkdir()
            for part in ("encoders", "graphs"):
                (cache / part).symlink_to(self._folder / "cache" / part)
            return self._fit(rows, Path(scratch) / "run", *settings, cache=cache)

    def _fit(self, rows: Path, out: Path, *settings: str, cache: Path | None = None) -> float:
        words = "fit", rows, "--pretrained", f"hf:{HUB_MODEL}", "--out", out, f"cache={cache or self._folder / 'cache'}"
        return measure(sys.executable, "-m", "branchfit", *words, *settings).seconds

    def _in_turn(
        self, texts: str, count: int, peers: list[Side]
    ) -> tuple[dict[Side, list[Result]], dict[Side, np.ndarray]]:
        """Each side's rounds, and each peer's vectors."""
        rounds, vectors = {side: [] for side in (self._ours, *peers)}, {}
        for _ in range(self._options.rounds):
            rounds[self._ours].append(self.run("branchfit", work="transformer", texts=texts, reviews=count))
            for name, precision in peers:
                result = self.run("encoders", work=name, precision=precision, texts=texts, reviews=count)
                rounds[name, precision].append(result)
                vectors[name, precision] = normalize(np.load(self._folder / "vectors.npy"))
        return rounds, vectors

    def _show(self, name: str, count: int, rounds: dict[Side, list[Result]], kept: dict[Side, float]) -> None:
        tokens = rounds[self._ours][0].tokens
        operations = tokens * LAYERS * (24 * WIDTH**2 + 4 * WIDTH * tokens / count)
        # OpenVINO takes bf16 where the CPU has it.
        runs_in = {side: side[1].replace("default", "bf16" if bf16_is_faster() else "fp32") for side in rounds}
        best = peaks(self._options.device, set(runs_in.values()))
        print(f"\n{name}, {count:,} texts of {tokens / count:.0f} tokens")
        print("  peak:", ", ".join(f"{own} {rate / 1e9:,.0f}" for own, rate in best.items()), "G operations/s")
        for side, own in rounds.items():
            seconds, _, one_text, megabytes = map(median, zip(*own, strict=True))
            found = [f"{count / seconds:.4g} texts/s", f"{operations / seconds / best[runs_in[side]]:.0%} of the peak"]
            found += [f"one text {1000 * one_text:.1f} ms"] * (name == "short_texts") + [f"{megabytes:,.0f} MB"]
            found += [f"keeps {kept[side]:.1%} of labels"] if side in kept else []
            print(f"  {' '.join(side)}: {', '.join(found)}")

    def _beats_default(self, rounds: dict[Side, list[Result]]) -> bool:
        ours, theirs = ([result.seconds for result in rounds[side]] for side in (self._ours, DEFAULT_PEER))
        return _judged("in bulk, beside sentence-transformers' default", ours, theirs, 4 if self._has_amx else 2)

    def _of_each_class(self, count: int) -> list[dict[str, str]]:
        labels = sorted({row["label"] for row in self._rows})
        return [row for label in labels for row in [own for own in self._rows if own["label"] == label][:count]]

    def _write(self, name: str, texts: list[str]) -> None:
        (self._folder / f"{name}.json").write_text(json.dumps([texts, []]))

    def _file(self, name: str, rows: list[dict[str, str]]) -> Path:
        with (path := self._folder / f"{name}.csv").open("w", encoding="utf-8", newline="") as file:
            csv.writer(file).writerows([("text", "label"), *((row["text"], row["label"]) for row in rows)])
        return path


def _judged(title: str, ours: list[float], theirs: list[float], target: float) -> bool:
    ratio = Ratio.of(ours, theirs)
    print(f"  {title}: {ratio}, target {target}", flush=True)
    return ratio.middle >= target
