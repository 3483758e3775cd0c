"""How quickly the labelling page answers on a large pool while its model refits, and in how much memory.

python benchmarks/labelling_speed.py DATA/wiki_en/train.parquet # on Linux

The texts are runs of eight words from Wikipedia. A row's class follows from its article's title, so the labels mean
little, which makes a fit no quicker. A client labels as fast as it is answered, so a refit is always under way.
"""

import argparse
import json
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from statistics import median

import httpx
import numpy as np
from pyarrow import parquet

CLASSES, WORDS, LABELS = ["people", "places", "science", "history", "sport", "arts"], 8, 500


def short_texts(articles: str) -> Iterator[dict[str, str]]:
    for batch in parquet.ParquetFile(articles).iter_batches(columns=["title", "text"]):
        for row in batch.to_pylist():
            words = row["text"].split()
            for start in range(0, len(words) - WORDS, WORDS):
                yield {
                    "text": " ".join(words[start : start + WORDS]),
                    "truth": CLASSES[len(row["title"]) % len(CLASSES)],
                }


def label_some(client: httpx.Client, truth: list[str], count: int, phase: str) -> None:
    rows, explanations = [], []
    turn = client.post("next").json()["turn"]
    for _ in range(count):
        action = {"kind": "label", "keys": [turn["key"]], "cell": truth[turn["row"]], "origin": turn["origin"]}
        began = time.perf_counter()
        client.post("act", json=action).raise_for_status()
        turn = client.post("next").json()["turn"]
        rows.append(time.perf_counter() - began)
        if turn["guess"]:
            client.get("explanation", params={"key": turn["key"], "name": turn["guess"]["cell"]}).raise_for_status()
            explanations.append(time.perf_counter() - began - rows[-1])
        client.get("status")
    for name, times in (("saving a label and getting the next row", rows), ("its explanation", explanations)):
        middle, tail = 1000 * np.quantile(times, [0.5, 0.99])
        print(f"{phase}, {name}: median {middle:.0f} ms, 99th percentile {tail:.0f} ms, of {len(times)}", flush=True)


def refit_seconds(path: Path, project: Path, pretrained: str) -> float:
    """Fitting, and choosing the next rows, on one thread as beside the page on two cores."""
    import torch

    from branchfit.labelling.embedding import Embedder
    from branchfit.labelling.encoded import EncodedPool
    from branchfit.labelling.loop import Loop
    from branchfit.labelling.pool import TextFile
    from branchfit.labelling.project import Project

    torch.set_num_threads(1)
    with Project.open(project) as opened:
        pool = opened.take_up(TextFile(str(path)), {})
        loop, times = Loop(opened, EncodedPool(pool, Embedder(pretrained, pool.documents), "single_label")), []
        while not loop.texts.complete:
            loop.texts.encode_more()
        for _ in range(6):
            began = time.perf_counter()
            loop.refit()
            times.append(time.perf_counter() - began)
    return median(times[1:])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("articles")
    parser.add_argument("--texts", type=int, default=101_000, help="a few more than a pool holds")
    parser.add_argument("--pretrained", default="auto")
    options = parser.parse_args()
    rows = list(islice(short_texts(options.articles), options.texts))
    with tempfile.TemporaryDirectory() as scratch:
        path, project, truth = Path(scratch, "texts.jsonl"), Path(scratch, "project"), [row["truth"] for row in rows]
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))
        words = [path, "--project", project, "--classes", ",".join(CLASSES), "--pretrained", options.pretrained]
        began = time.perf_counter()
        with subprocess.Popen(
            [sys.executable, "-m", "branchfit", "label", *words, "--port", "0"], stderr=subprocess.PIPE, text=True
        ) as server:
            try:
                url = next(found[0] for line in server.stderr if (found := re.search(r"http://\S+", line)))
                print(f"the page is served after {time.perf_counter() - began:.0f} s", flush=True)
                with httpx.Client(
                    base_url=f"{url}/api/", headers={"Labeller": "one"}, timeout=60, trust_env=False
                ) as client:
                    time.sleep(5)
                    label_some(client, truth, LABELS * 2 // 5, "while encoding")
                    while (status := client.get("status").json())["encoded"] < status["pool"]:
                        time.sleep(1)
                    print(f"{status['pool']:,} texts are encoded after {time.perf_counter() - began:.0f} s")
                    label_some(client, truth, LABELS * 3 // 5, "afterwards")
                peak = re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{server.pid}/status").read_text())
                print(f"peak memory: {int(peak[1]) * 1024 / 1e6:,.0f} MB", flush=True)
            finally:
                server.terminate()
        print(f"a refit on {LABELS} labels: {refit_seconds(path, project, options.pretrained):.2f} s")


if __name__ == "__main__":
    main()
