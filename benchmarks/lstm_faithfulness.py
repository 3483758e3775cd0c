"""Are an LSTM's explanations exact, and do the tokens that they rank first decide the prediction?

    python benchmarks/lstm_faithfulness.py runs/imdb DATA/imdb/test.parquet
    python benchmarks/lstm_faithfulness.py runs/trec DATA/trec/test.parquet --rows 500 --exactness-only

It needs a single-label head that splits exactly, and exits with 1 if a target is missed.
"""

import argparse
import sys

import numpy as np
import torch
from torch.func import functional_call

from branchfit.data.batches import padded
from branchfit.data.readers.rows import Rows
from branchfit.data.readers.sources import Files
from branchfit.features.compute import Compute
from branchfit.features.pooling import read_logits
from branchfit.inference.model import Model, only_head
from branchfit.nn.encoders.recurrent import RecurrentEncoder

TOLERANCE, LEAST_DROP, LEAST_RATIO = 1e-4, 0.1, 3


def contributions(explanation):
    return np.array([list(token.contributions.values()) for token in explanation.tokens])


def logits_of_ids(model, head, encoded):
    return read_logits(model.states(encoded, [head]), range(len(encoded)), [head.readout])[0]


def gradient_times_input(model, head, ids, label):
    """Of the centred logit, at the embeddings. Each position gets a row of its own, and so its own gradient."""
    rows = {
        name: table[torch.from_numpy(ids).long()].requires_grad_()
        for name, table in model.encoder.named_parameters()
        if name.endswith("embedding")
    }
    positions, mask = padded([np.arange(len(ids))], model.compute.device)
    states = functional_call(model.encoder, rows, (positions, mask, head.readout.selection))
    logits = head.readout.classify(head.readout.pool(states, mask).vector)[0]
    (logits[label] - logits.mean()).backward()
    return sum((table.grad * table.detach()).sum(1) for table in rows.values() if table.grad is not None).numpy()


def without_top_tenth(ids, explanation, scores):
    """Markers are not text, and stay."""
    in_text = np.flatnonzero([token.start is not None for token in explanation.tokens])
    ranked = in_text[np.argsort(-np.asarray(scores)[in_text], kind="stable")]
    return np.delete(ids, ranked[: max(1, round(len(in_text) / 10))])


def check_exactness(model, head, documents, explanations, logits):
    sums = np.array([contributions(one).sum(0) + list(one.bias.values()) for one in explanations])
    error = np.abs(sums - (logits - logits.mean(1, keepdim=True)).numpy()).max()

    branching = head.readout.head
    kept = branching.norm.running_mean.clone()
    hook = branching.agg.register_forward_hook(lambda module, inputs, output: output + 1)
    branching.norm.running_mean += 1
    shifted = model.explain(documents, {"": head})[""]
    hook.remove()
    branching.norm.running_mean.copy_(kept)
    moved = max(np.abs(contributions(a) - contributions(b)).max() for a, b in zip(explanations, shifted, strict=True))

    print(f"Largest error of contributions + bias against the logits: {error:.1e} (target {TOLERANCE:.0e})")
    print(f"Largest change of a contribution with 1 added to AGG and the mean: {moved:.1e} (target {TOLERANCE:.0e})")
    return max(error, moved) <= TOLERANCE


def check_deletion(model, head, encoded, explanations, logits, draws):
    task, random = head.description.task, np.random.default_rng(0)
    before, labels = task.probabilities(logits).max(1)

    def drops(rankings):
        shortened = [without_top_tenth(*row) for row in zip(encoded, explanations, rankings, strict=True)]
        after = task.probabilities(logits_of_ids(model, head, shortened)).gather(1, labels[:, None])[:, 0]
        return (before - after).numpy()

    rows = list(zip(encoded, explanations, labels.tolist(), strict=True))
    results = {
        "contribution": [drops(contributions(one)[:, label] for _, one, label in rows)],
        "weight alone": [drops([token.weight for token in one.tokens] for one in explanations)],
        "random": [drops(random.random(len(ids)) for ids in encoded) for _ in range(draws)],
    }
    # N-grams have no gradient.
    if not head.readout.terms:
        results["gradient × input"] = [drops(gradient_times_input(model, head, ids, label) for ids, _, label in rows)]
    print(f"\nThe predicted class has a mean probability of {before.mean():.3f}. After deleting the top tenth:\n")
    print("| ranked by | mean drop ± standard error | mean size of the change |\n|---|---|---|")
    for name, values in results.items():
        by_text = np.mean(values, 0)
        spread = by_text.std(ddof=1) / len(by_text) ** 0.5
        print(f"| {name} | {by_text.mean():.3f} ± {spread:.3f} | {np.abs(values).mean():.3f} |")
    # Against the size of each random change: their mean is near zero, since they go both ways.
    drop = np.mean(results["contribution"])
    ratio = drop / np.abs(results["random"]).mean()
    print(f"\nDrop {drop:.3f} (target {LEAST_DROP}), {ratio:.1f} times a random change (target {LEAST_RATIO})")
    return drop >= LEAST_DROP and ratio >= LEAST_RATIO


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("file", help="texts that the model was not trained on")
    parser.add_argument("--rows", type=int, default=200, help="drawn at random, the same each time")
    parser.add_argument("--draws", type=int, default=5, help="random deletions of each text")
    parser.add_argument("--exactness-only", action="store_true")
    arguments = parser.parse_args()

    # Gradients stop between windows, which would be unfair to gradient × input.
    RecurrentEncoder.window = 2**30
    model = Model(arguments.model, Compute.choose("cpu", "fp32"))
    heads = model.load_heads()
    head = heads[only_head(heads, "a model of one head")]
    documents = [row.document for row in Rows(Files(arguments.file), head.description.text)]
    documents = [documents[at] for at in np.random.default_rng(0).permutation(len(documents))[: arguments.rows]]
    encoded = model.tokenizer.encode(documents)
    explanations, logits = model.explain(documents, {"": head})[""], logits_of_ids(model, head, encoded)
    print(f"{len(documents):,} texts, {sum(map(len, encoded)):,} tokens, {logits.shape[1]} classes")

    passed = check_exactness(model, head, documents, explanations, logits)
    if not arguments.exactness_only:
        passed &= check_deletion(model, head, encoded, explanations, logits, arguments.draws)
    sys.exit(0 if passed else 1)


if __name__ == "__main__":
    main()
