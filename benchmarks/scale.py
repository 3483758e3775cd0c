"""Time per row and peak memory at ten times the usual size.

    python -m benchmarks scale DATA/imdb/unsupervised.parquet [--only corpus|labelled|predict]

The texts are segments of the reviews. The encoder is a narrow one, so that the network's steady cost
for each row cannot hide a cost elsewhere that grows.
"""

import csv
import random
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

from pyarrow import parquet

from benchmarks.common.commands import Cost, branchfit, train
from benchmarks.common.options import parser_of

WORKS = ("corpus", "labelled", "predict")
NARROW = ["stage=pretrain", "encoder.embedding=32", "encoder.hidden=32", "trainer.max_steps=5", "trainer.validations=1"]


class Files:
    def __init__(self, reviews: str, scratch: Path) -> None:
        self._text, self.scratch = " ".join(parquet.read_table(reviews)["text"].to_pylist()).replace("\n", " "), scratch

    def _stretches(self, count: int, characters: int) -> Iterator[str]:
        draw = random.Random(count)
        for _ in range(count):
            yield self._text[(start := draw.randrange(len(self._text) - characters)) : start + characters]

    def corpus(self, kilobytes: int) -> Path:
        with (path := self.scratch / "corpus.txt").open("w", encoding="utf-8") as file:
            file.writelines(text + "\n" for text in self._stretches(kilobytes, 999))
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


def main() -> None:
    parser = parser_of(__doc__)
    parser.add_argument("reviews")
    parser.add_argument("--only", nargs="+", choices=WORKS, default=WORKS)
    parser.add_argument("--share", type=float, default=1, help="of each size, for a quick look")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        files = Files(options.reviews, scratch := Path(name))

        def run(name: str, *overrides: str) -> Cost:
            return train(scratch / name, f"cache={scratch / 'cache' / name}", *overrides)[1]

        run("lm", *NARROW, f"data.train={files.corpus(1000)}")
        head = [f"pretrained={scratch / 'lm'}", "schedule.epochs=1"]
        run("model", *head, f"data.train={files.labelled(1000)}")
        works = {
            "corpus": ("kB of text", 50_000, lambda size: run(f"c{size}", *NARROW, f"data.train={files.corpus(size)}")),
            "labelled": ("rows", 25_000, lambda size: run(f"l{size}", *head, f"data.train={files.labelled(size)}")),
            "predict": ("texts", 100_000, lambda size: branchfit("predict", scratch / "model", files.labelled(size))),
        }
        for title, usual, work in map(works.get, options.only):
            compare(title, round(usual * options.share), work)
