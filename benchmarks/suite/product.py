"""BranchFiT's side, through its public commands only."""

import json
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from sklearn.metrics import f1_score

from benchmarks.common.commands import branchfit, branchfit_here, cold_cache, metrics_of
from benchmarks.suite.cells import Cell, Row, write_rows, write_texts
from benchmarks.suite.ledger import Score

_BINS = 15


def score_branchfit(cell: Cell, overrides: Sequence[str], scratch: Path, timed: bool) -> Score:
    run, seconds = scratch / "run", None
    shared = [*_data(cell, scratch), f"out={run}", f"seed={cell.seed}", "save.report=false", "baselines=[]"]
    arguments = ["train", *shared, *overrides]
    if "experiment=auto" in overrides and cell.labelled:
        # The same model, by the command that users call.
        arguments = ["fit", shared[0].removeprefix("data.train="), *shared[1:], *overrides]
    if timed:
        seconds = branchfit(*arguments, cold_cache(scratch)).seconds
    else:
        branchfit_here(*arguments)
    rows = predictions(run, cell, scratch)
    return Score.of(
        cell,
        [row["label"] for row in rows],
        validation=metrics_of(run).get("validation/accuracy"),
        macro_f1=float(f1_score([row.label for row in cell.scored], [row["label"] for row in rows], average="macro")),
        calibration_error=_calibration_error(cell, [row["probabilities"] for row in rows]),
        head_bytes=sum(path.stat().st_size for path in (run / "model" / "heads").iterdir()),
        encoder=json.loads((run / "run.json").read_bytes())["encoder"],
        seconds=seconds,
    )


def predictions(run: Path, cell: Cell, scratch: Path) -> list[dict]:
    """In place of data.test, which gives no row's answer: one pass yields both labels and probabilities."""
    texts = write_texts(scratch / "scored.parquet", [row.text for row in cell.scored])
    answers = scratch / "answers.jsonl"
    branchfit_here("predict", run, texts, "--out", answers)
    return [json.loads(line) for line in answers.read_bytes().splitlines()]


def _data(cell: Cell, scratch: Path) -> list[str]:
    if cell.labelled:
        rows = cell.labelled + [Row(text, "") for text in cell.unlabelled]
        return [f"data.train={write_rows(scratch / 'labelled.parquet', rows)}"]
    names = json.dumps(cell.classes, ensure_ascii=False, separators=(",", ":"))
    return [f"data.classes={names}", f"data.unlabelled={write_texts(scratch / 'unlabelled.parquet', cell.unlabelled)}"]


def _calibration_error(cell: Cell, probabilities: list[dict[str, float]]) -> float:
    """As in `metrics.json`: of the likeliest class, in bins of equal width."""
    confidence = np.array([max(by_class.values()) for by_class in probabilities])
    right = [
        max(by_class, key=by_class.__getitem__) == row.label
        for by_class, row in zip(probabilities, cell.scored, strict=True)
    ]
    bins = np.minimum((confidence * _BINS).astype(int), _BINS - 1)
    return float(np.abs(np.bincount(bins, confidence - right)).sum() / len(right))
