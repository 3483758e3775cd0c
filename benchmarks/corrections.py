"""What corrections do to a model that `branchfit fit` made from 250 labels.

    python benchmarks/corrections.py DATA/suite mistakes refit users

`mistakes` corrects all the mistakes among 1,000 other training rows, by `update` and through a running service, at once
and in five rounds of 200. `refit` fits again on all 1,250 rows, with nothing held out. In `users`, each calls one class
by another's name. Scores are on all the test rows. Models are kept in --models, so that a rerun is quick.
"""

import random
import tempfile
import time
from collections import Counter

import numpy as np
import torch
from after_training import fitted, labels, parser_of, shuffled, texts
from serving import call, serving

from branchfit.features.pooling import read_logits
from branchfit.features.states import MemoryStates
from branchfit.inference.updating import RejectedUpdateError, updated_head

SEED, LABELS, ROUNDS = 100, 250, 5
# The rows between the labels and these were used to choose the method and its constants.
POOL = slice(1750, 2750)
USERS, CORRECTIONS = 20, 20


def split(options, name):
    rows = shuffled(options.data / name / "train.parquet", SEED)
    test = shuffled(options.data / name / "test.parquet", "test")
    return fitted(options, f"{name}-{LABELS}", rows[:LABELS]), rows, test


def accuracy(guesses, rows):
    return 100 * np.mean(np.array(guesses) == labels(rows))


def wrong(guesses, rows):
    return [row for row, guess in zip(rows, guesses, strict=True) if guess != row.label]


def in_rounds(pool):
    size = len(pool) // ROUNDS
    return [pool[start : start + size] for start in range(0, len(pool), size)]


def guesser(model, rows):
    """The encoder reads the rows once, since an updated head keeps its adapter."""
    tokens = model._model.tokenizer.encode([(text,) for text in texts(rows)])
    layers = {}
    with torch.no_grad():
        for positions, batch in model._model.states(tokens, [model._head]).batches(range(len(tokens))):
            layers.update(zip(positions, batch.unpadded(), strict=True))
    states = MemoryStates(tokens, layers, model._model.encoder.widths)
    return lambda head: head.description.task.decide(read_logits(states, range(len(rows)), [head.readout])[0])


def by_update(model, batches):
    for batch in batches:
        corrections = wrong(model.predict(texts(batch)), batch)
        if corrections:
            model = model.update(texts(corrections), [row.label for row in corrections])
    return model


def by_feedback(server, head, classes, batches, test):
    def guesses(rows, by):
        return [row["label"] for row in call(server, "/predict", {"texts": texts(rows), "heads": [by]})["predictions"]]

    latest = "label"
    for batch in batches:
        # Feedback cannot add a class.
        corrections = [row for row in wrong(guesses(batch, latest), batch) if row.label in classes]
        if not corrections:
            continue
        body = {"texts": texts(corrections), "labels": [row.label for row in corrections]}
        state = call(server, "/feedback", {"head": head, "base": "label", **body})
        while state["pending"] and not state["error"]:
            time.sleep(0.2)
            state = call(server, f"/feedback?head={head}")
        assert not state["error"], state["error"]
        latest = head
    return accuracy(guesses(test, latest), test)


def mistakes(options, name):
    model, rows, test = split(options, name)
    guess = guesser(model, test)
    ways = {"at once": [rows[POOL]], "in rounds": in_rounds(rows[POOL])}
    before = accuracy(guess(model._head), test)
    after = {f"update {way}": accuracy(guess(by_update(model, ways[way])._head), test) for way in ways}
    with (
        tempfile.TemporaryDirectory() as learned,
        serving(options, options.models / f"{name}-{LABELS}", "--learn", learned) as server,
    ):
        for way, batches in ways.items():
            after[f"feedback {way}"] = by_feedback(server, way.replace(" ", "_"), model.labels, batches, test)
    return {"before": before} | {way: score - before for way, score in after.items()}


def refit(options, name):
    _, rows, test = split(options, name)
    every_row = rows[:LABELS] + rows[POOL]
    model = fitted(options, f"{name}-{len(every_row)}", every_row, **{"data.holdout": 0})
    return {"accuracy": accuracy(model.predict(texts(test)), test)}


def users(options, name):
    """Each sends 20 texts of a class, or all that the pool has, from 12. Scores are on their own labels."""
    model, rows, test = split(options, name)
    guess = guesser(model, test)
    base = np.array(guess(model._head))
    counts = Counter(row.label for row in rows[POOL])
    common = [label for label in model.labels if counts[label] >= 12]
    chooser = random.Random(0)
    gains = {"by evidence": [], "with redefine": []}
    for _ in range(USERS):
        old = chooser.choice(common)
        new = chooser.choice([label for label in model.labels if label != old])
        sent = chooser.sample([row.text for row in rows[POOL] if row.label == old], min(CORRECTIONS, counts[old]))
        tokens = model._model.tokenizer.encode([(text,) for text in sent])
        outputs = model._outputs(sent)
        truth = np.where(labels(test) == old, new, labels(test))
        for way, redefine in zip(gains, ([], [old]), strict=True):
            try:
                head = updated_head(model._head, tokens, outputs, [new] * len(sent), redefine=redefine)
            except RejectedUpdateError:
                head = model._head
            gains[way].append(100 * (np.mean(guess(head) == truth) - np.mean(base == truth)))
    ahead = {f"% ahead {way}": 100 * np.mean(np.array(gains[way]) > 0) for way in gains}
    return {f"gain {way}": np.mean(gains[way]) for way in gains} | ahead


PARTS = {part.__name__: part for part in (mistakes, refit, users)}


def main():
    parser = parser_of(__doc__, PARTS, "runs/corrections")
    parser.set_defaults(device="auto", precision="auto", threads=None)
    options = parser.parse_args()
    for part in options.parts:
        results = []
        for name in options.sets:
            results.append(PARTS[part](options, name))
            report(f"{name}, {part}", results[-1])
        report(f"mean, {part}", {key: np.mean([result[key] for result in results]) for key in results[0]})


def report(title, figures):
    print(f"{title}: {'; '.join(f'{key} {figure:.2f}' for key, figure in figures.items())}", flush=True)


if __name__ == "__main__":
    main()
