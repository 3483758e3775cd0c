"""What each kind of encoder costs: a pair against one direction, and one very long document.

    python benchmarks/encoders.py DATA
    python benchmarks/encoders.py DATA --only long --hub intfloat/e5-small-v2

DATA holds imdb/train.parquet. Each measurement is a new process on the CPU, and memory is its peak resident
size, which needs Linux. The LSTMs have random weights, as cost does not depend on them. It exits with 1 if a
target is missed.
"""

import argparse
import csv
import multiprocessing
import re
import statistics
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import torch

from branchfit.store.encoder import find_encoder

MOST_PAIR_RATIO, MOST_GIGABYTES = 2.2, 2
HUB = ["intfloat/e5-small-v2", "HuggingFaceTB/SmolLM2-135M"]


class Cost(NamedTuple):
    seconds: float
    peak: float
    """In gigabytes."""
    added: float
    """The peak less what the imports take, which would flatter any ratio."""


def gigabytes(field):
    return int(re.search(rf"{field}:\s*(\d+) kB", Path("/proc/self/status").read_text())[1]) * 1024 / 1e9


def cost_since(started, before):
    return Cost(time.perf_counter() - started, gigabytes("VmHWM"), gigabytes("VmHWM") - before)


def predicting(run, texts, options):
    import branchfit.inference.classifier

    torch.set_num_threads(options.threads)
    before = gigabytes("VmRSS")
    model = branchfit.load(run, device="cpu", precision=options.precision)
    started = time.perf_counter()
    assert len(model.predict(texts)) == len(texts)
    return cost_since(started, before)


def training(run, texts, options):
    """Forward and backward through the whole encoder, with Adam's step, on batches of 24."""
    from branchfit.data.batches import padded
    from branchfit.nn.encoders.base import LayerSelection
    from branchfit.runtime.batches import micro_batches

    torch.set_num_threads(options.threads)
    # The first optimiser imports much of torch.
    torch.optim.AdamW([torch.zeros(1)])
    before, saved = gigabytes("VmRSS"), find_encoder(run)
    encoder = saved.load().train()
    optimiser, top = torch.optim.AdamW(encoder.parameters(), fused=True), LayerSelection((len(encoder.widths) - 1,))
    started = time.perf_counter()
    for first in range(0, len(texts), 24):
        encoded, loss = saved.tokenizer.encode([(text,) for text in texts[first : first + 24]]), 0
        for micro_batch in micro_batches([len(ids) for ids in encoded], 16384):
            ids, mask = padded([encoded[at] for at in micro_batch], torch.device("cpu"))
            loss = loss + encoder(ids, mask, top, 1400)[0].mean()
        loss.backward()
        optimiser.step()
        optimiser.zero_grad()
    return cost_since(started, before)


def in_new_process(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


class Models:
    """Classifiers after one step, each made when first asked for."""

    def __init__(self, folder, reviews, options):
        self._folder, self._options = folder, options
        with (folder / "rows.csv").open("w", encoding="utf-8", newline="") as file:
            csv.writer(file).writerows([("text", "label"), *((reviews[row][:60], row % 2) for row in range(4))])
        (folder / "text.txt").write_text("\n".join(reviews[:2000]), encoding="utf-8")

    def _train(self, name, *arguments):
        from branchfit.settings.compose import compose_settings
        from branchfit.training.launch import train

        shared = ["trainer.max_steps=1", "trainer.accelerator=cpu", "data.holdout=0", "schedule.batch_size=2"]
        return train(compose_settings([f"out={self._folder / name}", *shared, *arguments])).path

    def _language_model(self, direction):
        arguments = [f"data.train={self._folder / 'text.txt'}", f"encoder={self._options.lstm}"]
        return self._train(f"lm-{direction}", "stage=pretrain", *arguments, f"direction={direction}")

    def classifier(self, name):
        if name == "bilstm":
            start = ["encoder=bilstm", f"tokenizer.path={self._language_model('forward')}"]
        elif name == "pair":
            start = [f"pretrained=[{self._language_model('forward')},{self._language_model('backward')}]"]
        elif name in ("forward", "backward", "both"):
            start = [f"pretrained={self._language_model(name)}"]
        else:
            start = [f"pretrained=hf:{name}", f"layers.index={self._options.hub_layer}"]
        rows = [f"data.train={self._folder / 'rows.csv'}", "data.folds=null"]
        return self._train(name.replace("/", "-"), *start, *rows)


def long_document(run, reviews, tokens):
    """Reviews joined until this model's tokenizer finds at least `tokens` in them, and its count."""
    tokenizer, count, size = find_encoder(run).tokenizer, 0, 0
    while count < tokens:
        size += 2 * (tokens - count) + 50
        text = " ".join(reviews)[:size]
        count = len(tokenizer.encode([(text,)])[0])
    return text, count


def compare_pair(models, reviews, options):
    runs, met = [models.classifier(name) for name in ("forward", "pair")], True
    for work, texts in ((predicting, reviews), (training, reviews[:48])):
        rounds = [[in_new_process(work, run, texts, options) for run in runs] for _ in range(options.rounds)]
        for field, unit in (("seconds", "s"), ("added", "GB beyond the imports")):
            values = [[getattr(cost, field) for cost in costs] for costs in rounds]
            one, pair = map(statistics.median, zip(*values, strict=True))
            ratios = sorted(second / first for first, second in values)
            met &= statistics.median(ratios) <= MOST_PAIR_RATIO
            print(
                f"{work.__name__} {len(texts)} reviews: one direction {one:.2f}, pair {pair:.2f} {unit}; ratio "
                f"{statistics.median(ratios):.2f} ({ratios[0]:.2f} to {ratios[-1]:.2f}), target {MOST_PAIR_RATIO}"
            )
    return met


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--only", nargs="+", choices=["pair", "speed", "long"], default=["pair", "speed", "long"])
    parser.add_argument("--lstm", choices=["awd_lstm_small", "awd_lstm"], default="awd_lstm_small")
    parser.add_argument("--kinds", nargs="*", default=["forward", "backward", "both", "pair", "bilstm"])
    parser.add_argument("--hub", nargs="*", default=HUB)
    parser.add_argument("--hub-layer", default="null", help="read this layer of hub models, not the last")
    parser.add_argument("--reviews", type=int, default=100)
    parser.add_argument("--tokens", type=int, default=100_000)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--precision", default="fp32")
    options = parser.parse_args()

    from branchfit.data.readers.rows import Rows
    from branchfit.data.readers.sources import Files

    rows = Rows(Files(str(options.data / "imdb/train.parquet")), ["text"])
    reviews = [row.document[0] for row in islice(rows, max(options.reviews, options.tokens // 20))]
    sample, met = reviews[: options.reviews], True
    with tempfile.TemporaryDirectory() as folder:
        models = Models(Path(folder), reviews, options)
        if "pair" in options.only:
            met &= compare_pair(models, sample, options)
        for name in [*options.kinds, *options.hub]:
            if "speed" in options.only:
                cost = in_new_process(predicting, models.classifier(name), sample, options)
                print(f"{name}: {len(sample) / cost.seconds:.1f} reviews a second, {cost.peak:.2f} GB", flush=True)
            if "long" in options.only:
                run = models.classifier(name)
                text, count = long_document(run, reviews, options.tokens)
                cost = in_new_process(predicting, run, [text], options)
                met &= cost.peak < MOST_GIGABYTES
                print(
                    f"{name}: {count:,} tokens in {cost.seconds:.0f} s, {cost.peak:.2f} GB, target {MOST_GIGABYTES}",
                    flush=True,
                )
    sys.exit(not met)


if __name__ == "__main__":
    main()
