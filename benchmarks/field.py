"""`branchfit fit` on the jobs that users bring: its test scores, time and memory, as a whole process.

    python -m benchmarks field DATA/field
    python -m benchmarks field DATA/field --sets issues_react --effort best

The issue reports are their official split, scored by macro F1. `patient_comments` has 400 labels, read with their
questions, and `products` 1,000. A seed draws those rows. The time includes scoring the test rows, unless --no-test
leaves them out. To time another release, put its source first in PYTHONPATH.
"""

import argparse
import sys
from collections import defaultdict
from pathlib import Path
from statistics import fmean
from tempfile import TemporaryDirectory
from typing import NamedTuple

from benchmarks.common.commands import branchfit, cold_cache, metrics_of
from benchmarks.common.options import parser_of
from benchmarks.common.tables import print_table


class Job(NamedTuple):
    arguments: list[str]
    scores: list[str]
    labels: int | None = None


ISSUES = dict.fromkeys(
    ("issues_react", "issues_vscode", "issues_tensorflow"), Job(["--text", "title", "--text", "body"], ["macro_f1"])
)
JOBS = ISSUES | {
    "patient_comments": Job(
        ["--task", "multi_label", "--text", "question", "--text", "text"], ["micro_f1", "macro_f1"], 400
    ),
    "products": Job(
        ["--label", "category", "--label", "subcategory"], ["category/accuracy", "subcategory/accuracy"], 1000
    ),
}
SYSTEMS = {"`fit`": "", "TF-IDF": "tfidf/", "mean pooling": "mean_pool/"}
COSTS = ("seconds", "CPU seconds", "MB")


def figures_of(options: argparse.Namespace, name: str, seed: int) -> dict[str, dict[str, float]]:
    """By score, and then by column."""
    job = JOBS[name]
    folder = options.data / name
    arguments = [folder / "train.parquet", *job.arguments, f"seed={seed}"]
    if labels := options.labels or job.labels:
        arguments.append(f"data.sample={labels}")
    if options.effort:
        arguments += ["--effort", options.effort]
    if not options.no_test:
        arguments += ["--test", folder / "test.parquet"]
    with TemporaryDirectory() as scratch:
        run = (options.keep or Path(scratch)) / f"{name}-{options.effort or 'normal'}-{seed}"
        cost = branchfit("fit", *arguments, "--out", run, cold_cache(Path(scratch)), *options.settings)
        metrics = metrics_of(run)
    print(f"{name}, seed {seed}: {cost}", file=sys.stderr)
    split = "validation" if options.no_test else "test"
    figures = {}
    for score in job.scores:
        keys = {title: f"{prefix}{split}/{score}" for title, prefix in SYSTEMS.items()}
        scores = {title: 100 * metrics[key] for title, key in keys.items() if key in metrics}
        figures[f"{split} {score}"] = scores | dict(zip(COSTS, cost, strict=True))
    return figures


def means(runs: list[dict[str, float]]) -> list[str]:
    """Blank for a baseline that the settings left out."""
    return [
        f"{fmean(run[column] for run in runs):.1f}" if all(column in run for run in runs) else ""
        for column in (*SYSTEMS, *COSTS)
    ]


def rows_of(options: argparse.Namespace):
    issues = []
    for name in options.sets:
        samples = defaultdict(list)
        for seed in options.seeds:
            for score, figures in figures_of(options, name, seed).items():
                samples[score].append(figures)
        for score, runs in samples.items():
            yield [f"`{name}`", score, *means(runs)]
            issues += runs if name in ISSUES else []
    if set(ISSUES) <= set(options.sets):
        yield ["the three `issues_*`", "macro_f1", *means(issues)]


def main() -> None:
    parser = parser_of(__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("settings", nargs="*", metavar="KEY=VALUE")
    parser.add_argument("--sets", nargs="+", choices=JOBS, default=list(JOBS))
    parser.add_argument("--effort", choices=["quick", "normal", "best"])
    parser.add_argument("--seeds", nargs="+", type=int, default=[0], help="each figure is their mean")
    parser.add_argument("--labels", type=int, help="another number of training rows")
    parser.add_argument("--no-test", action="store_true", help="give validation scores, for choosing and timing")
    parser.add_argument("--keep", type=Path, help="a new folder for the runs")
    options = parser.parse_intermixed_args()
    print_table(["set", "score", *SYSTEMS, *COSTS], rows_of(options))
