"""Whether the validation interval and `--min-accuracy` hold on new rows, when the labelled rows repeat.

    python benchmarks/repeats.py DATA results.jsonl --seeds 100 110                       # `fit` with its defaults
    python benchmarks/repeats.py DATA results.jsonl --seeds 100 110 --schedule head_only
    python benchmarks/repeats.py DATA results.jsonl --seeds 0 10 --new-rows train         # to choose settings

    near      100 texts, each three times, with "Re:" or "Fwd:" and a ticket number
    exact     24 texts, each ten times
    survey    400 rows of field/patient_comments, in which a few short answers are a fifth of the rows

But for the survey, even seeds draw from sst5 and odd ones from subj. Each sample is a line of the results file, and
those that are there already are not fitted again.
"""

import argparse
import json
import random
from itertools import product
from pathlib import Path

import numpy as np
from pyarrow import parquet
from sklearn.metrics import f1_score
from sklearn.preprocessing import MultiLabelBinarizer

import branchfit
from branchfit.inference.review import Reviewer

# Each case's texts, and copies of each.
CASES = {"near": (100, 3), "exact": (24, 10), "survey": (400, 1)}
ACCURACIES = (0.6, 0.7, 0.8, 0.9, 0.95)
NEW_ROWS = {"near": 1000, "exact": 1000, "survey": 2988}
# With `--new-rows train`, so many are set aside before any sample is drawn.
SET_ASIDE = 1000


def read(path):
    table = parquet.read_table(path)
    return list(zip(table["text"].to_pylist(), table["label"].to_pylist(), strict=True))


def set_of(case, seed):
    return "field/patient_comments" if case == "survey" else ("suite/sst5", "suite/subj")[seed % 2]


def as_tickets(rows, draw):
    return [
        (f"{draw.choice(['Re:', 'Fwd:'])} {text} [ticket {draw.randrange(100, 100_000)}]", label)
        for text, label in rows
    ]


def pool_and_new_rows(options, case, name):
    """The rows that samples are drawn from, and the new ones that all their models are scored on."""
    draw = random.Random(0)
    pool = read(options.data / name / "train.parquet")
    if options.new_rows == "train":
        draw.shuffle(pool)
        new = pool[:SET_ASIDE]
        pool = pool[SET_ASIDE:]
    else:
        new = draw.sample(read(options.data / name / "test.parquet"), NEW_ROWS[case])
    return pool, as_tickets(new, draw) if case == "near" else new


def fit_sample(pool, case, seed, schedule):
    draw = random.Random(f"{case} {seed}")
    texts, copies = CASES[case]
    rows = draw.sample(pool, texts) * copies
    if case == "near":
        rows = as_tickets(rows, draw)
    return branchfit.fit(*zip(*rows, strict=True), seed=seed, settings={"baselines": [], "schedule": schedule})


def outputs_of(models, texts):
    """Heads with no adapter on one encoder share a pass of it, which is most of the cost."""
    outputs = {}
    for encoder in {model._head.description.encoder for model in models.values()}:
        heads = {seed: model._head for seed, model in models.items() if model._head.description.encoder == encoder}
        outputs |= models[min(heads)]._model.outputs([(text,) for text in texts], heads)
    return outputs


def micro_f1(truth, predicted):
    flags = MultiLabelBinarizer().fit([*truth, *predicted])
    return f1_score(flags.transform(truth), flags.transform(predicted), average="micro")


def measure(model, outputs, truth):
    predicted = model._head.description.task.decide(outputs.logits)
    if isinstance(truth[0], list):
        key = "validation/micro_f1"
        right = np.array([set(ours) == set(true) for ours, true in zip(predicted, truth, strict=True)])
        score = micro_f1(truth, predicted)
    else:
        key = "validation/accuracy"
        right = np.array(predicted) == np.array(truth)
        score = right.mean()
    unreviewed = {}
    for accuracy in ACCURACIES:
        kept = ~Reviewer(model._head, accuracy).needs_review(outputs).numpy()
        unreviewed[accuracy] = {"rows": int(kept.sum()), "right": int(right[kept].sum())}
    return {
        "adapter": model._head.readout.selection.adapter is not None,
        "validation": model.scores[key],
        "low": model.scores[f"{key}_low"],
        "high": model.scores[f"{key}_high"],
        "new": float(score),
        "new_rows": len(truth),
        "unreviewed": unreviewed,
    }


def print_table(results):
    for case, schedule in sorted({(result["case"], result["schedule"]) for result in results}):
        samples = [result for result in results if (result["case"], result["schedule"]) == (case, schedule)]
        held = sum(result["low"] <= result["new"] <= result["high"] for result in samples)
        means = {key: np.mean([result[key] for result in samples]) for key in ("validation", "low", "high", "new")}
        print(f"{case}, schedule={schedule}: the interval holds in {held} of {len(samples)} samples")
        print("  means: validation {validation:.1%} ({low:.1%} to {high:.1%}), new rows {new:.1%}".format(**means))
        for accuracy in ACCURACIES:
            counts = [result["unreviewed"][str(accuracy)] for result in samples]
            rates = [count["right"] / count["rows"] for count in counts if count["rows"]]
            share = sum(count["rows"] for count in counts) / sum(result["new_rows"] for result in samples)
            lowest = f", at worst {min(rates):.1%} right" if rates else ""
            short = sum(rate < accuracy for rate in rates)
            print(
                f"  at {accuracy}: {len(rates)} leave rows unreviewed ({share:.0%} of all{lowest}), {short} fall short"
            )


def read_results(path):
    return [json.loads(line) for line in path.read_text(encoding="utf-8").splitlines()]


def measure_set(options, case, name):
    done = {(result["case"], result["seed"], result["schedule"]) for result in read_results(options.results)}
    seeds = [
        seed
        for seed in range(*options.seeds)
        if set_of(case, seed) == name and (case, seed, options.schedule) not in done
    ]
    if not seeds:
        return
    pool, new = pool_and_new_rows(options, case, name)
    texts, truth = zip(*new, strict=True)
    models = {seed: fit_sample(pool, case, seed, options.schedule) for seed in seeds}
    with options.results.open("a", encoding="utf-8") as file:
        for seed, outputs in outputs_of(models, texts).items():
            run = {"case": case, "seed": seed, "schedule": options.schedule}
            print(json.dumps(run | measure(models[seed], outputs, truth)), file=file)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("results", type=Path)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--seeds", nargs=2, type=int, default=(100, 110), metavar=("FIRST", "PAST_LAST"))
    parser.add_argument("--schedule", default="auto")
    parser.add_argument("--new-rows", choices=("test", "train"), default="test")
    options = parser.parse_args()
    options.results.touch()
    for case, parity in product(options.cases, range(2)):
        measure_set(options, case, set_of(case, parity))
    print_table(read_results(options.results))


if __name__ == "__main__":
    main()
