"""Any BranchFiT configuration beside TF-IDF, mean pooling with logistic regression, and SetFit, on the same rows.

    python -m benchmarks suite DATA/suite --run fit="experiment=auto" --run bundled=""
    benchmarks/peers_env.sh PEERS
    python -m benchmarks suite DATA/suite --sets cr trec6 --sizes few --setfit PEERS/bin/python

Each set is a folder with train.parquet and test.parquet. A rerun skips what is done, and cannot tell that BranchFiT's
code has changed: pass --again then. The peers' scores on test rows are kept beside this file, since SetFit is slow.

--sizes  few, more: 8 and 64 labels a class, or 5 and 10 with over 20 classes
         partly: as few, with up to 2,000 more rows in the file that have no label
         none: the classes' names and up to 2,000 unlabelled texts, with no peers
--on     test: the same 1,000 test rows for every sample
         train: up to 1,000 other training rows, with other seeds, for choosing defaults
         alike: as train, but with as many rows for each class, for checking validation scores and calibration
--filler puts so many words of a template before every text
--timed  a new process for each fit, less the scoring. Download the encoders first, with an untimed run
"""

import argparse
import shlex
import sys
import tempfile
from pathlib import Path

from benchmarks.common.commands import RunFailedError
from benchmarks.common.options import parser_of
from benchmarks.suite.cells import GROUPS, LABELS_A_CLASS, MINILM, Cell, draw
from benchmarks.suite.filler import with_filler
from benchmarks.suite.ledger import Ledger, Score, System
from benchmarks.suite.peers import score_mean, score_setfit, score_tfidf
from benchmarks.suite.product import score_branchfit
from benchmarks.suite.standings import Standings

BASELINES = ["tfidf", "mean"]


def configuration(argument: str) -> System:
    title, equals, overrides = argument.partition("=")
    words = tuple(shlex.split(overrides))
    if not equals or not all("=" in word or word.startswith("~") for word in words):
        raise argparse.ArgumentTypeError(f'{argument!r} is not NAME="KEY=VALUE ...", such as fit="experiment=auto"')
    return System(title, "branchfit", words)


def parse() -> argparse.Namespace:
    parser = parser_of(__doc__)
    add = parser.add_argument
    add("data", type=Path)
    add("--run", type=configuration, action="append", default=[], metavar="NAME=OVERRIDES", help="may be repeated")
    add("--sets", nargs="+", default=["ten"], help="ten (the default), seven, or folders' names")
    add("--sizes", nargs="+", choices=LABELS_A_CLASS, default=["few", "more"])
    add("--samples", type=int, default=3)
    add("--on", choices=["test", "train", "alike"], default="test")
    add("--baselines", nargs="*", choices=BASELINES, default=BASELINES, help="those to compute where they are missing")
    add("--encoder", default=MINILM, help="of mean pooling")
    add("--setfit", metavar="PYTHON", help="of the peers' environment. Without it, only kept scores are shown")
    add("--setfit-encoder", default="sentence-transformers/paraphrase-mpnet-base-v2", help="its usual one by default")
    add("--filler", type=int, metavar="WORDS")
    add("--timed", action="store_true")
    add("--again", action="store_true", help="score the configurations afresh")
    add("--show", action="store_true", help="only print what is done")
    add("--results", type=Path, default=Path("runs/suite.jsonl"))
    add("--peers", type=Path, default=Path(__file__).with_name("peers.jsonl"), help="the peers' kept scores")
    options = parser.parse_args()
    options.sets = list(dict.fromkeys(name for word in options.sets for name in GROUPS.get(word, [word])))
    if missing := [name for name in options.sets if not (options.data / name / "train.parquet").is_file()]:
        parser.error(f"{options.data} has no train.parquet for {', '.join(missing)}")
    return options


def is_due(options: argparse.Namespace, cell: Cell, system: System, kept: Score | None) -> bool:
    if system.kind in BASELINES:
        return bool(cell.labelled) and system.kind in options.baselines and not kept
    lacking = not kept or (options.timed and "seconds" not in kept.facts)
    if system.kind == "setfit":
        return bool(cell.labelled and options.setfit) and lacking
    return lacking or options.again


def score(options: argparse.Namespace, cell: Cell, system: System) -> Score:
    if system.kind == "tfidf":
        return score_tfidf(cell)
    if system.kind == "mean":
        return score_mean(cell, options.encoder)
    # Removed at once, since a run holds a copy of its encoder.
    with tempfile.TemporaryDirectory() as scratch:
        if system.kind == "setfit":
            return score_setfit(cell, options.setfit_encoder, options.setfit, Path(scratch), options.timed)
        return score_branchfit(cell, system.settings, Path(scratch), options.timed)


def fill(options: argparse.Namespace, cells: list[Cell], systems: list[System], ledger: Ledger) -> int:
    """Score what is missing, and count the failures."""
    due = [
        (cell, system)
        for cell in cells
        for system in systems
        if is_due(options, cell, system, ledger.find(cell, system))
    ]
    failures = 0
    for count, (cell, system) in enumerate(due, 1):
        place = f"{count}/{len(due)} {cell.name}, {cell.size}, sample {cell.sample}, {system.title}"
        try:
            result = score(options, cell, system)
        except RunFailedError as error:
            failures += 1
            print(f"{place} failed:\n{error}", file=sys.stderr)
            continue
        if system.kind == "branchfit" or cell.on != "test" or options.filler:
            ledger.add(options.results, cell, system, result)
        else:
            # A time holds only on the machine that measured it, so it stays out of the kept file.
            if not ledger.find(cell, system):
                ledger.add(options.peers, cell, system, result._replace(facts={}))
            if result.facts:
                ledger.add(options.results, cell, system, result)
        print(f"{place}: {result.accuracy:.1%}", file=sys.stderr)
    return failures


def main() -> None:
    options = parse()
    systems = [
        System("TF-IDF", "tfidf"),
        System("mean + LR", "mean", (options.encoder,)),
        System("SetFit", "setfit", (options.setfit_encoder,)),
        *options.run,
    ]
    # Samples outermost, so that an unfinished run already covers every set.
    cells = [
        draw(options.data / name, size, sample, options.on)
        for sample in range(options.samples)
        for size in dict.fromkeys(options.sizes)
        for name in options.sets
    ]
    if options.filler:
        cells = [with_filler(cell, options.filler) for cell in cells]
    if empty := next((cell for cell in cells if not cell.scored), None):
        sys.exit(f"{empty.name} has no row left to score at the size {empty.size}")
    ledger = Ledger(options.peers, options.results)
    failures = 0 if options.show else fill(options, cells, systems, ledger)
    print("\n".join(Standings(cells, systems, ledger).lines()))
    if failures:
        sys.exit(f"Failed runs: {failures}")
