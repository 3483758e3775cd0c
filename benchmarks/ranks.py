"""A language model's throughput on different numbers of ranks, each with one thread.

    python -m benchmarks ranks DATA [--ranks 1,2] [--steps 30] [--repeats 1] [--streams-per-rank N] [KEY=VALUE]...

DATA is the folder that holds wiki_en/train.parquet, or any file of text. Every run has the same total
batch, unless --streams-per-rank lets it grow with the ranks. The machine should be otherwise idle, with a
core for each rank.
"""

import csv
import tempfile
from pathlib import Path
from statistics import harmonic_mean, median

from benchmarks.common.commands import branchfit
from benchmarks.common.options import parser_of

WARM_UP_SHARE = 0.2


def tokens_per_second(ranks: int, steps: int, settings: list[str]) -> float:
    """As the run logs it, so starting and tokenising do not count."""
    with tempfile.TemporaryDirectory() as out:
        fixed = [f"out={out}", f"trainer.devices={ranks}", f"trainer.max_steps={steps}"]
        branchfit("train", *settings, *fixed)
        with Path(out, "history.csv").open(encoding="utf-8") as file:
            rows = [row for row in csv.DictReader(file) if row["metric"] == "train/tokens_per_second"]
    # The rows cover equal numbers of tokens, so this is all the tokens over all the time.
    return harmonic_mean([float(row["value"]) for row in rows if int(row["step"]) > WARM_UP_SHARE * steps])


def main() -> None:
    parser = parser_of(__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("settings", nargs="*", help="settings of branchfit train, such as trainer.accelerator=gpu")
    parser.add_argument("--ranks", default="1,2")
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--repeats", type=int, default=1)
    parser.add_argument("--streams-per-rank", type=int)
    options = parser.parse_intermixed_args()
    text = options.data / "wiki_en/train.parquet" if options.data.is_dir() else options.data
    settings = ["stage=pretrain", f"data.train={text}", "data.holdout=0", "tokenizer.sample_characters=2000000"]
    settings += ["trainer.accelerator=cpu", "trainer.threads=1", "trainer.validations=1"]
    settings += ["trainer.checkpoint_seconds=86400", *options.settings]

    speeds: dict[int, list[float]] = {int(ranks): [] for ranks in options.ranks.split(",")}
    # In turns, so that a change in the machine's speed falls on every number of ranks.
    for _ in range(options.repeats):
        for ranks, measured in speeds.items():
            batch = [f"schedule.batch_size={ranks * options.streams_per_rank}"] if options.streams_per_rank else []
            measured.append(tokens_per_second(ranks, options.steps, [*settings, *batch]))
    first = median(next(iter(speeds.values())))
    print("ranks  tokens/s  speed-up  each run")
    for ranks, measured in speeds.items():
        each = " ".join(f"{speed:,.0f}" for speed in measured)
        print(f"{ranks:5}  {median(measured):8,.0f}  {median(measured) / first:8.2f}  {each}")
