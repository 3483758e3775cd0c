"""What the baselines add to the time of a run with many classes, and how well they score.

python benchmarks/many_classes.py DATA/wiki_en/train.parquet

A class is a Wikipedia article, and its rows are the openings of its paragraphs. Each run starts from a cold cache and
writes no report. The model's time is that of a run without baselines.
"""

import argparse
import random
import tempfile
from collections import defaultdict
from pathlib import Path

import pyarrow
from pyarrow import parquet
from runs import train

_CHARACTERS, _TEST_ROWS = 200, 2


def write_splits(articles: str, folder: Path, classes: int, rows: int) -> list[str]:
    """`rows` are for each class. Gives the overrides that name the files."""
    paragraphs, draw = defaultdict(list), random.Random(0)
    for row in parquet.read_table(articles, columns=["title", "text"]).to_pylist():
        if len(row["text"]) >= _CHARACTERS:
            paragraphs[row["title"]].append(row["text"][:_CHARACTERS])
    titles = draw.sample([title for title, own in paragraphs.items() if len(own) >= rows + _TEST_ROWS], classes)
    drawn = {title: draw.sample(paragraphs[title], rows + _TEST_ROWS) for title in titles}
    for split, part in (("train", slice(rows)), ("test", slice(rows, None))):
        table = [{"text": text, "label": title} for title, own in drawn.items() for text in own[part]]
        parquet.write_table(pyarrow.Table.from_pylist(table), folder / f"{split}.parquet")
    return [f"data.{split}={folder / split}.parquet" for split in ("train", "test")]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("articles")
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--classes", type=int, default=1000)
    parser.add_argument("--rows", type=int, default=5, help="training rows for each class")
    parser.add_argument("--baselines", nargs="+", default=["tfidf", "mean_pool"])
    options = parser.parse_intermixed_args()
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        shared = write_splits(options.articles, scratch, options.classes, options.rows)
        shared += ["save.report=false", *options.overrides]
        (_, alone), (metrics, beside) = (
            train(scratch / run, *shared, f"cache={scratch / run}-cache", f"baselines=[{','.join(baselines)}]")
            for run, baselines in (("alone", []), ("beside", options.baselines))
        )
    added = beside.seconds - alone.seconds
    print(f"the model: {alone.seconds:.1f} s, {alone.megabytes:.0f} MB, test accuracy {metrics['test/accuracy']:.1%}")
    print(f"the baselines: {added:.1f} s more, {beside.megabytes:.0f} MB")
    for baseline in options.baselines:
        print(f"{baseline}: test accuracy {metrics[f'{baseline}/test/accuracy']:.1%}")
    print(f"baselines ÷ model: {added / alone.seconds:.2f}")


if __name__ == "__main__":
    main()
