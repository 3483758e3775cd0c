"""What a default `branchfit push` costs: each head beside the one that is uploaded, on the same test rows.

    python benchmarks/sharing.py DATA/suite MODELS/trec6 MODELS/cr

Each model's folder has the name of the set that it was fitted on.
"""

import argparse
from pathlib import Path

import pandas

from branchfit.features.compute import Compute
from branchfit.inference.model import Model
from branchfit.inference.review import Reviewer
from branchfit.inference.sharing import shared_head
from branchfit.nn.readout import Outputs
from branchfit.store.head import SavedHead


def scores(head: SavedHead, outputs: Outputs, labels: list[str], min_accuracy: float) -> dict[str, float]:
    task = head.description.task
    targets = task.targets(labels)
    metrics = task.metrics(outputs.logits, targets)
    row = {name: metrics[name] for name in ("accuracy", "macro_f1", "calibration_error")}
    row["confidence"] = float(task.confidence(outputs.logits).mean())
    if head.summary:
        kept = ~Reviewer(head, min_accuracy).needs_review(outputs)
        row["novel"] = float((head.summary.novelty(outputs) > 1).float().mean())
        row["unreviewed"] = float(kept.float().mean())
        row["right of those"] = float(task.are_right(outputs.logits, targets)[kept].float().mean())
    return row


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("suite", type=Path)
    parser.add_argument("models", type=Path, nargs="+")
    parser.add_argument("--rows", type=int, default=1000, help="the most test rows of each set")
    parser.add_argument("--min-accuracy", type=float, default=0.9)
    options = parser.parse_args()
    table = {}
    for folder in options.models:
        test = pandas.read_parquet(options.suite / folder.name / "test.parquet")
        test = test.sample(min(options.rows, len(test)), random_state=0)
        model = Model(folder, Compute.choose("cpu", "auto"))
        [whole] = model.load_heads().values()
        shared = shared_head(whole, {}, whole=False)
        heads = {"whole": whole, "pushed": shared.head}
        outputs = model.outputs([(text,) for text in test["text"]], heads)
        labels = list(map(str, test["label"]))
        for name, head in heads.items():
            table[folder.name, name] = scores(head, outputs[name], labels, options.min_accuracy)
        table[folder.name, "pushed"]["card's accuracy"] = shared.scores.get("validation/accuracy", float("nan"))
    print((100 * pandas.DataFrame(table).T).round(1).to_string(na_rep=""))


if __name__ == "__main__":
    main()
