"""The service under load, from clients on loopback that each send one text at a time.

    python benchmarks/serving.py clients MODEL DATA    32 clients for 60 s, against `branchfit predict`
    python benchmarks/serving.py heads MODEL DATA      2,000 heads against one
    python benchmarks/serving.py feedback MODEL DATA   32 clients for 60 s while feedback arrives, against none
    python benchmarks/serving.py queue MODEL DATA      a short request beside two of 32 long texts

MODEL has one single-label head, of which the others are perturbed copies, adapter and all.
DATA is a folder with a test.parquet.
"""

import argparse
import copy
import http.client
import json
import random
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import urlsplit

import numpy as np
import psutil
import torch
from pyarrow import parquet

from branchfit.features.compute import Compute
from branchfit.inference.model import Model
from branchfit.store.head import head_path, save_head


class Reply(NamedTuple):
    text: int
    head: str
    seconds: float
    prediction: dict[str, Any] | None
    """None for an error."""


class Server(NamedTuple):
    port: int
    process: psutil.Process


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


def command(options: argparse.Namespace, *words: object) -> list[str]:
    compute = ["--device", options.device, "--precision", options.precision]
    threads = ["--threads", options.threads] if options.threads else []
    return list(map(str, [sys.executable, "-m", "branchfit", *words, *compute, *threads]))


@contextmanager
def serving(options: argparse.Namespace, folder: Path, *words: object) -> Iterator[Server]:
    words = ("serve", folder, "--port", 0, *words)
    with subprocess.Popen(command(options, *words), stderr=subprocess.PIPE, text=True) as process:
        try:
            assert process.stderr
            line = process.stderr.readline()
            assert line.startswith("Serving"), line
            yield Server(urlsplit(line.split()[-1]).port or 0, psutil.Process(process.pid))
        finally:
            process.kill()


def drive(server: Server, texts: list[str], plans: list[Iterator[tuple[int, str]]]) -> tuple[list[Reply], float]:
    """A client for each plan, which names its requests' texts and heads. Gives the replies and the seconds in all."""

    def client(plan: Iterator[tuple[int, str]]) -> list[Reply]:
        connection, replies = http.client.HTTPConnection("127.0.0.1", server.port, timeout=600), []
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
        replies = [reply for own in pool.map(client, plans) for reply in own]
    return replies, time.perf_counter() - started


def call(server: Server, path: str, body: object = None) -> Any:
    with closing(http.client.HTTPConnection("127.0.0.1", server.port, timeout=600)) as connection:
        connection.request("GET" if body is None else "POST", path, None if body is None else json.dumps(body))
        response = connection.getresponse()
        answer = json.load(response)
    if response.status != 200:
        raise http.client.HTTPException(answer)
    return answer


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
    started = time.perf_counter()
    done = subprocess.run(command(options, "predict", folder, file, *words), stdout=subprocess.PIPE, check=True)
    return [json.loads(line) for line in done.stdout.splitlines()], time.perf_counter() - started


def clients(options: argparse.Namespace, texts: list[str], scratch: Path) -> dict[str, Any]:
    """Each client has a head of its own. `predict` is timed with one head, and without its start-up."""
    folder = with_heads(options.model, scratch, options.clients)
    right, _ = predict(options, folder, texts)
    start_up = predict(options, folder, [texts[0][:20]], "--head", "user0")[1]
    predict_rate = len(texts) / (predict(options, folder, texts, "--head", "user0")[1] - start_up)
    with serving(options, folder) as server:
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
        "share of predict's throughput (target 0.7)": len(differences) / seconds / predict_rate,
        "median latency, s": median,
        "99th-percentile latency, s": slowest,
    }


def heads(options: argparse.Namespace, texts: list[str], scratch: Path) -> dict[str, Any]:
    """Two servers take turns on the same texts. The one that waits is suspended, so that it costs nothing."""
    folders = {size: with_heads(options.model, scratch / str(size), size) for size in (1, options.heads)}
    seconds, errors = dict.fromkeys(folders, 0.0), 0
    with serving(options, folders[1]) as one, serving(options, folders[options.heads]) as many:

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
        "share of one head's throughput (target 0.8, or 0.7 with adapters)": seconds[1] / seconds[options.heads],
        "MB a head, once loaded (target 0.25, or 0.5 with adapters)": loaded,
        "MB a head, after the requests": used,
    }


def feedback(options: argparse.Namespace, texts: list[str], scratch: Path) -> dict[str, Any]:
    """Each client has a learned head of its own, and corrections go to them in turn, with random labels.

    The time without feedback is split into halves before and after, so that a drift in speed favours neither.
    """
    draw, users = random.Random(0), [f"user{client}" for client in range(options.clients)]
    with serving(options, options.model, "--learn", scratch / "learned") as server:
        [(base, described)] = call(server, "/heads")["heads"].items()

        def correct(user: str, size: int) -> None:
            labels = draw.choices(described["labels"], k=size)
            call(server, "/feedback", {"head": user, "base": base, "texts": draw.sample(texts, size), "labels": labels})

        def states() -> list[dict[str, Any]]:
            return [call(server, f"/feedback?head={user}") for user in users]

        def once_learned() -> int:
            while any(state["pending"] and not state["error"] for state in states()):
                time.sleep(0.5)
            return sum(state["version"] for state in states())

        def teach() -> list[float]:
            started, waits = time.perf_counter(), []
            for turn in range(round(options.seconds * options.rate)):
                time.sleep(max(0, started + turn / options.rate - time.perf_counter()))
                sent = time.perf_counter()
                correct(users[turn % len(users)], 1)
                waits.append(time.perf_counter() - sent)
            return waits

        for user in users:
            correct(user, options.corrections)
        versions = once_learned()
        before, first_half = drive(server, texts, for_a_while(options, texts, options.seconds / 2))
        with ThreadPoolExecutor(1) as teacher:
            teaching = teacher.submit(teach)
            during, seconds = drive(server, texts, for_a_while(options, texts, options.seconds))
        waits, at_the_end, ended = teaching.result(), states(), time.perf_counter()
        once_learned()
        lag, failed = time.perf_counter() - ended, sum(bool(state["error"]) for state in states())
        after, second_half = drive(server, texts, for_a_while(options, texts, options.seconds / 2))
    without = len(before + after) / (first_half + second_half)
    return {
        "errors": sum(reply.prediction is None for reply in before + during + after),
        "heads whose refit failed": failed,
        "corrections acknowledged": len(waits),
        "median time to acknowledge one, s": np.median(waits),
        "refits while the clients ran": sum(state["version"] for state in at_the_end) - versions,
        "corrections pending when they stopped": sum(state["pending"] for state in at_the_end),
        "time to learn those, s": lag,
        "without feedback, texts/s": without,
        "with feedback, texts/s": len(during) / seconds,
        "share of the throughput (target 0.7)": len(during) / seconds / without,
        "99th-percentile latency without, s": np.percentile([reply.seconds for reply in before + after], 99),
        "99th-percentile latency with, s": np.percentile([reply.seconds for reply in during], 99),
    }


def queue(options: argparse.Namespace, texts: list[str], scratch: Path) -> dict[str, Any]:
    """The long texts are the 64 longest. A short request is sent again and again for as long as both long ones run."""
    longest = sorted(texts, key=len)[-64:]
    with serving(options, options.model) as server:

        def timed(own: list[str]) -> float:
            started = time.perf_counter()
            call(server, "/predict", {"texts": own})
            return time.perf_counter() - started

        timed(longest[:8])
        alone, long, short, shares = [timed(["A wonderful film."]) for _ in range(20)], [], [], []
        for _ in range(options.rounds):
            with ThreadPoolExecutor(2) as pool:
                running, waits = [pool.submit(timed, longest[side::2]) for side in (0, 1)], []
                while not any(request.done() for request in running):
                    time.sleep(0.1)
                    waits.append(timed(["A wonderful film."]))
            long.append(min(request.result() for request in running))
            short += waits
            shares.append(max(waits) / long[-1])
    return {
        "short request alone, median s": np.median(alone),
        "the quicker long request, median s": np.median(long),
        "short requests beside them": len(short),
        "their median, s": np.median(short),
        "their slowest, s": max(short),
        "slowest as a share of the long (target 0.1)": max(shares),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    benchmarks = {"clients": clients, "heads": heads, "feedback": feedback, "queue": queue}
    parser.add_argument("benchmark", choices=benchmarks)
    parser.add_argument("model", type=Path)
    parser.add_argument("data", type=Path)
    for name, default in {"texts": 1000, "clients": 32, "seconds": 60, "heads": 2000, "rounds": 2}.items():
        parser.add_argument(f"--{name}", type=int, default=default, help=f"{default} by default")
    parser.add_argument("--corrections", type=int, default=20, help="that each head has at the start; 20 by default")
    parser.add_argument("--rate", type=float, default=5, help="corrections a second; 5 by default")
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


if __name__ == "__main__":
    main()
