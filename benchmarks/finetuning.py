"""`fit` with nothing set on all of a set's training rows, beside fine-tuning the whole encoder.

    python -m benchmarks finetuning DATA/suite
    python -m benchmarks finetuning DATA/suite --sets emotion --sides whole

Both are scored on all the test rows. A time is a whole process, less the scoring. The results are kept, so each side
can run alone and the table still has both. A rerun cannot tell that the code has changed: pass --again then. To choose
--rate or --epochs, add --on train, which holds out a sixth of the training rows and never opens the test rows.
"""

import argparse
import json
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.common.commands import branchfit, cold_cache, measure
from benchmarks.common.options import parser_of
from benchmarks.common.tables import print_table
from benchmarks.suite.cells import MANY_CLASSES, Cell, shuffled, write_rows
from benchmarks.suite.ledger import Ledger, Score, System
from benchmarks.suite.product import predictions
from benchmarks.suite.standings import paired_difference

COLUMNS = ("set", "`fit`", "whole encoder", "difference", "`fit`'s seconds (CPU)", "the other's", "share of CPU time")


def cell_of(folder: Path, on: str) -> Cell:
    rows = shuffled(folder / "train.parquet", 0)
    if on == "test":
        scored = shuffled(folder / "test.parquet", "test")
    else:
        scored, rows = rows[: len(rows) // 6], rows[len(rows) // 6 :]
    return Cell(folder.name, "all", 0, 0, on, sorted({row.label for row in rows}), rows, [], scored)


def systems_of(options: argparse.Namespace, cell: Cell) -> dict[str, System]:
    # With many classes, each has few rows, and the new layer needs more passes over them.
    epochs = options.epochs or (10 if len(cell.classes) > MANY_CLASSES else 4)
    return {
        "fit": System("fit", "branchfit", tuple(options.settings)),
        "whole": System("whole", "finetuning", (options.encoder, str(options.rate), str(epochs))),
    }


def score(cell: Cell, system: System, scratch: Path) -> Score:
    labelled = write_rows(scratch / "labelled.parquet", cell.labelled)
    if system.kind == "branchfit":
        cost = branchfit("fit", labelled, "--out", scratch / "run", cold_cache(scratch), *system.settings)
        guesses = [row["label"] for row in predictions(scratch / "run", cell, scratch)]
        return Score.of(cell, guesses, seconds=cost.seconds, cpu_seconds=cost.cpu_seconds)
    files = labelled, write_rows(scratch / "scored.parquet", cell.scored), scratch / "answers.json"
    cost = measure(sys.executable, "-m", "benchmarks.sides.with_transformers", *system.settings, *files)
    answers = json.loads(files[-1].read_bytes())
    times = {name: getattr(cost, name) - answers[f"scoring_{name}"] for name in ("seconds", "cpu_seconds")}
    return Score.of(cell, answers["guesses"], **times)


def cells_of(options: argparse.Namespace, name: str, ledger: Ledger) -> list[str]:
    cell = cell_of(options.data / name, options.on)
    systems = systems_of(options, cell)
    for system in map(systems.get, options.sides):
        if options.again or not ledger.find(cell, system):
            with TemporaryDirectory() as scratch:
                ledger.add(options.results, cell, system, score(cell, system, Path(scratch)))
    ours, theirs = (ledger.find(cell, system) for system in systems.values())
    accuracies = [f"{100 * side.accuracy:.1f}" if side else "" for side in (ours, theirs)]
    times = ["{seconds:.0f} ({cpu_seconds:.0f})".format(**side.facts) if side else "" for side in (ours, theirs)]
    difference = share = ""
    if ours and theirs:
        gap, error = paired_difference([(cell, ours, theirs)])
        difference = f"{100 * gap:+.1f} ± {100 * error:.1f}"
        share = f"{ours.facts['cpu_seconds'] / theirs.facts['cpu_seconds']:.2f}"
    return [f"`{name}`", *accuracies, difference, *times, share]


def main() -> None:
    parser = parser_of(__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("settings", nargs="*", metavar="KEY=VALUE", help="for fit")
    parser.add_argument("--sets", nargs="+", default=["emotion", "banking77"])
    parser.add_argument("--sides", nargs="*", choices=["fit", "whole"], default=["fit", "whole"], help="those to run")
    parser.add_argument("--encoder", default="intfloat/e5-small-v2", help="the one that is fine-tuned")
    parser.add_argument("--rate", type=float, default=1e-4, help="its peak learning rate")
    parser.add_argument("--epochs", type=int, help="4 by default, or 10 with over 20 classes")
    parser.add_argument("--on", choices=["test", "train"], default="test")
    parser.add_argument("--again", action="store_true")
    parser.add_argument("--results", type=Path, default=Path("runs/finetuning.jsonl"))
    options = parser.parse_intermixed_args()
    ledger = Ledger(options.results)
    print_table(COLUMNS, (cells_of(options, name, ledger) for name in options.sets))
