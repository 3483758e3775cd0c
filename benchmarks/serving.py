"""The service under load, from clients on loopback that each send one text at a time.

    python -m benchmarks serving clients MODEL DATA    32 clients for 60 s, against `branchfit predict`
    python -m benchmarks serving heads MODEL DATA      2,000 heads against one

MODEL has one single-label head, of which the others are perturbed copies, adapter and all.
DATA is a folder with a test.parquet.
"""

import argparse
import copy
import http.client
import json
import random
import shutil
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from pyarrow import parquet

from benchmarks.common.commands import branchfit
from benchmarks.common.options import parser_of
from benchmarks.common.service import Server, serving
from branchfit.features.compute import Compute
from branchfit.inference.model import Model
from branchfit.store.head import head_path, save_head


class Reply(NamedTuple):
    text: int
    head: str
    seconds: float
    prediction: dict[str, Any] | None
    """None for an error."""


def with_heads(source: Path, folder: Path, heads: int) -> Path:
    model = Model(source, Compute.choose("cpu"))
    [head] = model.load_heads().values()
    shutil.copytree(model.folder / "encoder", folder / "encoder")
    torch.manual_seed(0)
    for index in range(heads):
        readout = copy.deepcopy(head.readout)
        adapter = readout.selection.adapter
        for weight in (*readout.parameters(), *(adapter.parameters() if adapter else ())):
            weight *= 1 + 0.3 * torch.randn_like(weight)
        save_head(head_path(folder, f"user{index}"), replace(head, readout=readout))
    return folder


def compute_options(options: argparse.Namespace) -> list[object]:
    threads = ["--threads", options.threads] if options.threads else []
    return ["--device", options.device, "--precision", options.precision, *threads]


def drive(server: Server, texts: list[str], plans: list[Iterator[tuple[int, str]]]) -> tuple[list[Reply], float]:
    """A client for each plan, which names its requests' texts and heads. Gives the replies and the seconds in all."""

    def client(plan: Iterator[tuple[int, str]]) -> list[Reply]:
        connection, replies = server.connect(), []
        for text, head in plan:
            body, started = json.dumps({"texts": [texts[text]], "heads": [head]}).encode(), time.perf_counter()
            try:
                connection.request("POST", "/predict", body, {"Content-Type": "application/json"})
                [prediction] = json.load(connection.getresponse())["predictions"]
            except (OSError, http.client.HTTPException, KeyError, ValueError):
                connection.close()
                prediction = None
            replies.append(Reply(text, head, time.perf_counter() - started, prediction))
        connection.close()
        return replies

    started = time.perf_counter()
    with ThreadPoolExecutor(len(plans)) as pool:
        replies = [reply for client_replies in pool.map(client, plans) for reply in client_replies]
    return replies, time.perf_counter() - started


def for_a_while(options: argparse.Namespace, texts: list[str], seconds: float) -> list[Iterator[tuple[int, str]]]:
    """A plan for each client, with a head of its own."""
    turns, end = count(), time.perf_counter() + seconds

    def plan(client: int) -> Iterator[tuple[int, str]]:
        while time.perf_counter() < end:
            yield next(turns) % len(texts), f"user{client}"

    return [plan(client) for client in range(options.clients)]


def predict(options: argparse.Namespace, folder: Path, texts: list[str], *words: str) -> tuple[list[Any], float]:
    file = folder / "texts.jsonl"
    file.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    answers = folder / "answers.jsonl"
    cost = branchfit("predict", folder, file, "--out", answers, *words, *compute_options(options))
    return [json.loads(line) for line in answers.read_bytes().splitlines()], cost.seconds


def clients(options: argparse.Namespace, texts: list[str], scratch: Path) -> dict[str, Any]:
    """Each client has a head of its own. `predict` is timed with one head, and without its start-up."""
    folder = with_heads(options.model, scratch, options.clients)
    right, _ = predict(options, folder, texts)
    start_up = predict(options, folder, [texts[0][:20]], "--head", "user0")[1]
    predict_rate = len(texts) / (predict(options, folder, texts, "--head", "user0")[1] - start_up)
    with serving(folder, *compute_options(options)) as server:
        drive(server, texts, [iter([(0, "user0")])])
        replies, seconds = drive(server, texts, for_a_while(options, texts, options.seconds))
    differences = [
        max(abs(reply.prediction["probabilities"][label] - value) for label, value in wanted.items())
        for reply in replies
        if reply.prediction and (wanted := right[reply.text]["heads"][reply.head]["probabilities"])
    ]
    median, slowest = np.percentile([reply.seconds for reply in replies], [50, 99])
    return {
        "requests": len(replies),
        "errors": len(replies) - len(differences),
        "answers off by more than 1e-4": sum(difference > 1e-4 for difference in differences),
        "largest difference in a probability": max(differences),
        "predict, texts/s": predict_rate,
        "service, texts/s": len(differences) / seconds,
        "share of predict's throughput": len(differences) / seconds / predict_rate,
        "median latency, s": median,
        "99th-percentile latency, s": slowest,
    }


def heads(options: argparse.Namespace, texts: list[str], scratch: Path) -> dict[str, Any]:
    """Two servers take turns on the same texts. The one that waits is suspended, so that it costs nothing."""
    folders = {size: with_heads(options.model, scratch / str(size), size) for size in (1, options.heads)}
    seconds, errors = dict.fromkeys(folders, 0.0), 0
    compute = compute_options(options)
    with serving(folders[1], *compute) as one, serving(folders[options.heads], *compute) as many:

        def megabytes_a_head() -> float:
            return float(many.process.memory_info().rss - one.process.memory_info().rss) / (options.heads - 1) / 1e6

        servers = {1: one, options.heads: many}
        for server in servers.values():
            drive(server, texts, [iter([(0, "user0")])])
            server.process.suspend()
        loaded = megabytes_a_head()
        for turn in range(options.rounds):
            for size, server in sorted(servers.items(), reverse=turn % 2 == 1):
                requests = iter([(text, f"user{(turn * len(texts) + text) % size}") for text in range(len(texts))])
                server.process.resume()
                replies, taken = drive(server, texts, [requests] * options.clients)
                server.process.suspend()
                seconds[size] += taken
                errors += sum(reply.prediction is None for reply in replies)
        used = megabytes_a_head()
    return {
        "heads asked for": min(options.heads, options.rounds * len(texts)),
        "errors": errors,
        **{f"{size} loaded, texts/s": options.rounds * len(texts) / taken for size, taken in seconds.items()},
        "share of one head's throughput": seconds[1] / seconds[options.heads],
        "MB a head, once loaded": loaded,
        "MB a head, after the requests": used,
    }


def main() -> None:
    parser = parser_of(__doc__)
    benchmarks = {"clients": clients, "heads": heads}
    parser.add_argument("benchmark", choices=benchmarks)
    parser.add_argument("model", type=Path)
    parser.add_argument("data", type=Path)
    for name, default in {"texts": 1000, "clients": 32, "seconds": 60, "heads": 2000, "rounds": 2}.items():
        parser.add_argument(f"--{name}", type=int, default=default, help=f"{default} by default")
    parser.add_argument("--threads", type=int)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--precision", default="auto")
    options = parser.parse_args()
    texts = random.Random(0).sample(
        parquet.read_table(options.data / "test.parquet")["text"].to_pylist(), options.texts
    )
    with tempfile.TemporaryDirectory() as scratch:
        figures = benchmarks[options.benchmark](options, texts, Path(scratch))
    compute = Model(options.model, Compute.choose(options.device, options.precision)).compute
    print(f"{compute.device}, {compute.precision}, {options.threads or torch.get_num_threads()} threads")
    for name, value in figures.items():
        print(f"{name:46}{value:>10{'d' if isinstance(value, int) else '.3g'}}")
