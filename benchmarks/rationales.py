"""Do a model's explanations point at the words that people marked, and as well as occlusion does?

    python benchmarks/rationales.py runs/tweets DATA/suite/tweet_rationales/test.parquet

The file has `text`, `label` and `spans`. Neutral rows are left out, since their span is mostly the whole text. Each
method ranks a text's tokens for its true class, and is scored by average precision against the marked ones.
"""

import argparse

import numpy as np
from faithfulness import logits_of_ids
from pyarrow import parquet
from sklearn.metrics import average_precision_score

from branchfit.features.compute import Compute
from branchfit.inference.model import Model


def rankings(model, head, text, label, random):
    """Each token's offsets, and each method's score for it. Markers are left out."""
    [explanation], [ids] = model.explain([(text,)], {"": head})[""], model.tokenizer.encode([(text,)])
    places, tokens = zip(
        *((at, own) for at, own in enumerate(explanation.tokens) if own.start is not None), strict=True
    )
    task = head.description.task
    without = task.centred(logits_of_ids(model, head, [np.delete(ids, at) for at in places]))
    return [(token.start, token.end) for token in tokens], {
        "contribution": [token.contributions[label] for token in tokens],
        "weight alone": [token.weight for token in tokens],
        "occlusion": -without[:, task.labels.index(label)].numpy(),
        "random": random.random(len(tokens)),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("file", help="texts that the model was not trained on")
    parser.add_argument("--rows", type=int, default=200, help="drawn at random, the same each time")
    arguments = parser.parse_args()

    model, random = Model(arguments.model, Compute.choose("cpu")), np.random.default_rng(0)
    [head] = model.load_heads().values()
    rows = [row for row in parquet.read_table(arguments.file).to_pylist() if row["label"] != "neutral"]
    scores = {}
    for row in (rows[at] for at in random.permutation(len(rows))[: arguments.rows]):
        offsets, methods = rankings(model, head, row["text"], row["label"], random)
        marked = [any(start < last and first < end for first, last in row["spans"]) for start, end in offsets]
        # Where all of a text is marked, or none, every ranking is as good as another.
        for name, ranking in methods.items() if any(marked) and not all(marked) else ():
            scores.setdefault(name, []).append(average_precision_score(marked, ranking))
    print(f"{len(scores['random'])} texts\n\n| ranked by | average precision ± standard error |\n|---|---|")
    for name, own in scores.items():
        print(f"| {name} | {np.mean(own):.3f} ± {np.std(own, ddof=1) / len(own) ** 0.5:.3f} |")


if __name__ == "__main__":
    main()
