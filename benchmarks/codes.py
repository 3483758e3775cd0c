"""Several codes a text on `patient_comments`, and a taxonomy on `products`.

    python -m benchmarks codes DATA RUNS [KEY=VALUE]...

Each sample of the training rows is fitted once by `branchfit fit`, with any settings given, and kept in RUNS. The rules
of deciding are then compared on the same logits. `--spare` scores training rows that were not drawn, on which settings
can be chosen, in place of the test rows. `--classes` lists every code of the training file, as a codebook would.
"""

import json
import random
from pathlib import Path

import torch
from pyarrow import parquet

from benchmarks.common.commands import branchfit
from benchmarks.common.options import parser_of
from branchfit.features.compute import Compute
from branchfit.inference.model import Model
from branchfit.inference.review import PrecisionFilter, Reviewer
from branchfit.inference.taxonomy import joined_outputs

PROMISE = 0.9
LABELS = {"patient_comments": 400, "products": 1000}
OPTIONS = {
    "patient_comments": ("--task", "multi_label", "--text", "question", "--text", "text"),
    "products": ("--label", "category", "--label", "subcategory"),
}


def fitted(options, name, seed):
    """The model of one sample, and the rows to score."""
    folder = options.data / "field" / name
    train = parquet.read_table(folder / "train.parquet")
    order = random.Random(seed).sample(range(len(train)), len(train))
    n_labels = options.labels or LABELS[name]
    run = options.runs / f"{name}-{n_labels}-{seed}"
    options.runs.mkdir(parents=True, exist_ok=True)
    if not (run / "metrics.json").exists():
        parquet.write_table(train.take(order[:n_labels]), run.with_suffix(".parquet"))
        arguments = [*OPTIONS[name], *options.settings]
        if name == "patient_comments":
            codebook = sorted({code for cell in train["label"].to_pylist() for code in cell})
            run.with_suffix(".yaml").write_text(json.dumps(codebook), encoding="utf-8")
            arguments += ["--classes", run.with_suffix(".yaml")]
        branchfit("fit", run.with_suffix(".parquet"), "--out", run, *arguments)
    scored = train.take(order[n_labels:]) if options.spare else parquet.read_table(folder / "test.parquet")
    return Model(run, Compute.choose()), scored.to_pylist()[: options.rows]


def codes(model, rows):
    [head] = model.load_heads().values()
    task = head.description.task
    outputs = model.outputs([(row["question"], row["text"]) for row in rows], {"": head})[""]
    targets = task.targets([row["label"] for row in rows])
    is_alone = torch.tensor([task.alone != "auto" and label in task.alone for label in task.labels])
    # Listing a code with no row changes no other code's logit, so one fit also shows the model without the list.
    has_rows = torch.tensor([label in task.thresholds for label in task.labels])
    unlisted = outputs.logits.where(has_rows, -30)
    cases = {
        "one threshold": (task.model_copy(update={"thresholds": {}, "alone": ()}), unlisted),
        "without --classes": (task, unlisted),
        "as saved": (task, outputs.logits),
    }
    for title, (rule, logits) in cases.items():
        scores = rule.metrics(logits, targets)
        chosen = rule.chosen(logits)
        never_given = int((has_rows & ~chosen.any(0)).sum())
        clashes = chosen[:, is_alone].any(1) & (chosen.sum(1) > 1)
        yield (
            f"{title}: micro F1 {scores['micro_f1']:.1%}, macro F1 {scores['macro_f1']:.1%}, "
            f"{never_given} of the {int(has_rows.sum())} learned codes never given, "
            f"{int(clashes.sum())} rows with a lone code beside another"
        )
    given = PrecisionFilter(head, PROMISE).are_sure(outputs)
    hits = (given & targets[:, : len(task.labels)]).sum()
    yield f"--min-precision {PROMISE}: precision {hits / given.sum():.1%}, {hits / targets.sum():.1%} of the true codes"


def taxonomy(model, rows):
    heads = model.load_heads(["category", "subcategory"])
    separate = model.outputs([(row["text"],) for row in rows], {name: head.alone() for name, head in heads.items()})
    joined = joined_outputs(heads, separate)
    paths = set(heads["category"].description.taxonomy.paths)
    for title, outputs in {"separate heads": separate, "joined": joined}.items():
        labels = {name: head.description.task.decide(outputs[name].logits) for name, head in heads.items()}
        right = {
            name: torch.tensor([label == row[name] for label, row in zip(labels[name], rows, strict=True)]).float()
            for name in heads
        }
        impossible = sum(pair not in paths for pair in zip(*labels.values(), strict=True)) / len(rows)
        accuracies = ", ".join(f"{name} {right[name].mean():.1%}" for name in heads)
        yield f"{title}: {accuracies}, impossible pairs {impossible:.1%}"
    kept = torch.ones(len(rows), dtype=torch.bool)
    for name, head in heads.items():
        kept &= ~Reviewer(head, PROMISE).needs_review(joined[name])
        accuracy = f", {right[name][kept].mean():.1%} right" if kept.any() else ""
        yield f"--min-accuracy {PROMISE}: {kept.float().mean():.1%} get a {name}{accuracy}"


def main():
    parser = parser_of(__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("runs", type=Path)
    parser.add_argument("settings", nargs="*", metavar="KEY=VALUE")
    parser.add_argument("--sets", nargs="+", default=list(LABELS), choices=list(LABELS))
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--spare", action="store_true")
    parser.add_argument("--labels", type=int, help="Fewer training rows, for a quick check.")
    parser.add_argument("--rows", type=int, help="The most rows to score.")
    options = parser.parse_args()
    for name in options.sets:
        measure = taxonomy if name == "products" else codes
        for seed in options.seeds:
            for line in measure(*fitted(options, name, seed)):
                print(f"{name}, sample {seed}, {line}", flush=True)
