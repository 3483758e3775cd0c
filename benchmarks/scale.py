"""Time per row and peak memory at ten times the usual size, and how soon input past a limit is refused.

python benchmarks/scale.py DATA/imdb/unsupervised.parquet [--only corpus|labelled|predict|limits]

The texts are segments of the reviews. The encoder is a narrow one, so that the network's steady cost
for each row cannot hide a cost elsewhere that grows.
"""

import argparse
import csv
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from pyarrow import parquet
from runs import Cost, branchfit, train

NARROW = ["stage=pretrain", "encoder.embedding=32", "encoder.hidden=32", "trainer.max_steps=5", "trainer.validations=1"]


class Files:
    def __init__(self, reviews: str, scratch: Path) -> None:
        self._text, self.scratch = " ".join(parquet.read_table(reviews)["text"].to_pylist()).replace("\n", " "), scratch

    def _stretches(self, count: int, characters: int) -> Iterator[str]:
        draw = random.Random(count)
        for _ in range(count):
            yield self._text[(start := draw.randrange(len(self._text) - characters)) : start + characters]

    def corpus(self, megabytes: int) -> Path:
        with (path := self.scratch / "corpus.txt").open("w", encoding="utf-8") as file:
            file.writelines(text + "\n" for text in self._stretches(megabytes * 1000, 999))
        return path

    def labelled(self, rows: int) -> Path:
        with (path := self.scratch / "rows.csv").open("w", encoding="utf-8", newline="") as file:
            writer = csv.writer(file)
            writer.writerow(("text", "label"))
            writer.writerows((text, " the " in text) for text in self._stretches(rows, 60))
        return path


def compare(title: str, usual: int, run: Callable[[int], Cost]) -> None:
    small, large = run(usual), run(10 * usual)
    for size, cost in ((usual, small), (10 * usual, large)):
        print(f"{size:,} {title}: {cost.seconds:.0f} s, {cost.megabytes:.0f} MB")
    print(
        f"  time per row × {large.seconds / small.seconds / 10:.2f}, memory × {large.megabytes / small.megabytes:.2f}"
    )


def refusal(title: str, path: Path, rows: list[tuple[str, object]], *overrides: str) -> None:
    with path.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows([("text", "label"), *rows])
    began = time.perf_counter()
    command = [sys.executable, "-m", "branchfit", "train", f"data.train={path}", f"out={path}.run", *overrides]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    print(f"{title}: exit {done.returncode} after {time.perf_counter() - began:.0f} s, {done.stderr.strip()}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("reviews")
    parser.add_argument("--only", nargs="+", default=["corpus", "labelled", "predict", "limits"])
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        files = Files(options.reviews, scratch := Path(name))

        def run(name: str, *overrides: str) -> Cost:
            return train(scratch / name, f"cache={scratch / 'cache' / name}", *overrides)[1]

        run("lm", *NARROW, f"data.train={files.corpus(1)}")
        head = [f"pretrained={scratch / 'lm'}", "schedule.epochs=1"]
        run("model", *head, f"data.train={files.labelled(1000)}")
        if "corpus" in options.only:
            compare("MB of text", 50, lambda size: run(f"c{size}", *NARROW, f"data.train={files.corpus(size)}"))
        if "labelled" in options.only:
            compare("labelled rows", 25_000, lambda size: run(f"l{size}", *head, f"data.train={files.labelled(size)}"))
        if "predict" in options.only:
            compare(
                "rows to predict", 100_000, lambda size: branchfit("predict", scratch / "model", files.labelled(size))
            )
        if "limits" in options.only:
            refusal("a text of 20 million characters", scratch / "long.csv", [("ab " * 7_000_000, 0), ("b", 1)], *head)
            refusal("50,000 classes", scratch / "classes.csv", [(f"text {n}", n) for n in range(50_000)], *head)


if __name__ == "__main__":
    main()
