"""Are an LSTM's explanations exact, and do the tokens that they rank first decide the prediction?

    python -m benchmarks lstm_faithfulness runs/imdb DATA/imdb/test.parquet

It needs a single-label head that splits exactly.
"""

from unittest.mock import patch

import numpy as np
import torch
from torch.func import functional_call

from benchmarks.common.options import parser_of
from benchmarks.common.tables import mean_and_error, print_table
from branchfit.data.batches import padded
from branchfit.data.readers.rows import Rows
from branchfit.data.readers.sources import Files
from branchfit.features.compute import Compute
from branchfit.features.pooling import read_logits
from branchfit.inference.model import Model, only_head
from branchfit.nn.encoders.recurrent import RecurrentEncoder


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


def largest_error(explanations, logits):
    sums = np.array([contributions(one).sum(0) + list(one.bias.values()) for one in explanations])
    return np.abs(sums - (logits - logits.mean(1, keepdim=True)).numpy()).max()


def print_drops(model, head, encoded, explanations, logits, draws):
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
    cells = ([name, mean_and_error(np.mean(values, 0))] for name, values in results.items())
    print_table(["ranked by", "mean drop ± standard error"], cells)


# Gradients stop between windows, which would be unfair to gradient × input.
@patch.object(RecurrentEncoder, "window", 2**30)
def main():
    parser = parser_of(__doc__)
    parser.add_argument("model")
    parser.add_argument("file", help="texts that the model was not trained on")
    parser.add_argument("--rows", type=int, default=200, help="drawn at random, the same each time")
    parser.add_argument("--draws", type=int, default=5, help="random deletions of each text")
    arguments = parser.parse_args()

    model = Model(arguments.model, Compute.choose("cpu", "fp32"))
    heads = model.load_heads()
    head = heads[only_head(heads, "a model of one head")]
    documents = [row.document for row in Rows(Files(arguments.file), head.description.text)]
    documents = [documents[at] for at in np.random.default_rng(0).permutation(len(documents))[: arguments.rows]]
    encoded = model.tokenizer.encode(documents)
    explanations, logits = model.explain(documents, {"": head})[""], logits_of_ids(model, head, encoded)
    print(f"{len(documents):,} texts, {sum(map(len, encoded)):,} tokens, {logits.shape[1]} classes")
    print(f"Largest error of contributions + bias against the logits: {largest_error(explanations, logits):.1e}")
    print_drops(model, head, encoded, explanations, logits, arguments.draws)
