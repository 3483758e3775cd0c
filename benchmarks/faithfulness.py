"""Do the explanations of `fit`'s models point at what decided, and at what people marked? How fast are they?

    python -m benchmarks faithfulness DATA OUT                                  # five sets, three samples
    python -m benchmarks faithfulness DATA OUT --peers --sets tweet_rationales emotion    # needs captum and shap

Each sample fits 300 training rows with nothing set, and explains 200 test rows in fp32. OUT keeps the models and a line
for each measurement, so a rerun does only what is missing, and a run with `--rows 0` only fits. The tables are of all
that OUT holds. Each compares its methods on the rows that all of them have.

drop         the fall in the predicted class's probability, once the top tenth of the tokens is deleted
agreement    the average precision of the ranking for the true class, against the tokens that people marked
             It is also given for the rightly predicted rows alone, where the model has a reason for that class.
correlation  of the words' sum with a class's logit, over the rows that explain it: the classes' mean, and their range
"""

import hashlib
import json
import time
from collections import defaultdict
from itertools import compress
from pathlib import Path

import numpy as np
from pyarrow import parquet
from sklearn.metrics import average_precision_score

import branchfit
from benchmarks.common.options import parser_of
from benchmarks.common.rankings import PEERS, RANKINGS, Subject
from benchmarks.common.tables import mean_and_error, print_table

SETS = {
    "tweet_rationales": "suite",
    "emotion": "suite",
    "trec6": "suite",
    "zh_waimai": "suite",
    "issues_react": "field",
}
FIELDS = ("text", "title", "body")
KEYS = ("drop", "agreement")
SUMS = "sums"
"""What stands as the method, in the lines that hold the words' sums."""


def shuffled(options, name, split, seed):
    """By a hash, since a generator's stream may change with its library's version and orphan the kept lines."""
    rows = parquet.read_table(options.data / SETS[name] / name / f"{split}.parquet").to_pylist()
    return sorted(rows, key=lambda row: hashlib.sha256(f"{seed} {texts_of(row)}".encode()).digest())


def texts_of(row):
    return {field: row[field] or "" for field in FIELDS if field in row}


def fitted(options, name, sample):
    folder = options.out / f"{name}-{sample}"
    if not folder.is_dir():
        rows = shuffled(options, name, "train", sample)[: options.labels]
        branchfit.fit([texts_of(row) for row in rows], [row["label"] for row in rows], seed=sample).save(folder)
    return folder


def cpu_seconds(function, *arguments):
    began = time.process_time()
    result = function(*arguments)
    return result, time.process_time() - began


def measured(subject, document, row, ranking):
    """One method on one row."""
    ids = subject.ids(document)
    spans = subject.spans(document)
    probabilities = subject.task.probabilities(subject.logits([ids]))[0]
    predicted = int(probabilities.argmax())
    label = subject.task.labels[predicted]
    scores, seconds = cpu_seconds(ranking, subject, document, label)
    ranked = np.array(list(spans))[np.argsort(-np.array(scores), kind="stable")]
    shortened = np.delete(ids, ranked[: max(1, round(len(ranked) / 10))])
    after = subject.task.probabilities(subject.logits([shortened]))[0, predicted]
    record = {"drop": float(probabilities[predicted] - after), "seconds": seconds}

    # A neutral tweet's span is mostly all of it.
    if "spans" in row and row["label"] != "neutral":
        marked = [any(span.start < end and start < span.end for start, end in row["spans"]) for span in spans.values()]
        if any(marked) and not all(marked):
            if row["label"] != label:
                scores = ranking(subject, document, row["label"])
            record["agreement"] = average_precision_score(marked, scores)
    return record


def sums(subject, document, row):
    """The words' sum and the logit for each class that is explained unasked, with the time that a prediction takes."""
    explanation = subject.explain(document, ())
    _, seconds = cpu_seconds(subject.model.logits, [document], {"": subject.head})
    pairs = {
        label: [sum(word.contributions[label] for word in explanation.words), explanation.logits[label]]
        for label in explanation.bias
    }
    return {"pairs": pairs, "right": explanation.prediction["label"] == row["label"], "seconds": seconds}


class Ledger:
    """Measurements by set, sample, method and row. They hold no text."""

    def __init__(self, path):
        self._path = path
        self.records = defaultdict(dict)
        for line in path.read_text().splitlines() if path.exists() else ():
            record = json.loads(line)
            self.records[record["set"], record["sample"], record["method"]][record["row"]] = record

    def add(self, name, sample, method, row, values):
        record = {"set": name, "sample": sample, "method": method, "row": row, **values}
        self.records[name, sample, method][row] = record
        with self._path.open("a") as file:
            file.write(json.dumps(record) + "\n")

    def shared(self, name, methods):
        """For each sample that has any, each method's records of the rows that all of them have."""
        samples = []
        for sample in sorted({sample for set_name, sample, _ in self.records if set_name == name}):
            by_method = {method: self.records.get((name, sample, method), {}) for method in methods}
            rows = sorted(set.intersection(*map(set, by_method.values())))
            if rows:
                samples.append({method: [records[row] for row in rows] for method, records in by_method.items()})
        return samples


def measure(options, ledger, name, sample):
    subject = Subject(fitted(options, name, sample))
    rankings = RANKINGS | (PEERS if options.peers else {})
    warmed = set()
    for number, row in enumerate(shuffled(options, name, "test", "test")[: options.rows]):
        document = tuple(texts_of(row).values())
        if not 0 < len(subject.spans(document)) <= options.longest:
            continue
        for method, ranking in rankings.items():
            if number in ledger.records[name, sample, method]:
                continue
            if method not in warmed:
                # The first call imports, loads and compiles.
                ranking(subject, ("A first text",) * len(document), subject.task.labels[0])
                warmed.add(method)
            ledger.add(name, sample, method, number, measured(subject, document, row, ranking))
        if number not in ledger.records[name, sample, SUMS]:
            ledger.add(name, sample, SUMS, number, sums(subject, document, row))


def values(samples, method, key):
    """For each row, the mean of the samples. They share their test rows, so a row must count once in an error."""
    by_row = defaultdict(list)
    for record in (record for sample in samples for record in sample[method] if key in record):
        by_row[record["row"]].append(record[key])
    return np.array([np.mean(by_row[row]) for row in sorted(by_row)])


def correlations(records):
    """For each class."""
    by_label = defaultdict(list)
    for record in records:
        for label, pair in record["pairs"].items():
            by_label[label].append(pair)
    return [np.corrcoef(np.array(pairs).T)[0, 1] for pairs in by_label.values() if len(pairs) > 2]


def agreement_where_right(samples, method):
    """The mean of the samples' means, since each is right on other rows."""
    means = []
    for sample in samples:
        rightly_predicted = compress(sample[method], (record["right"] for record in sample[SUMS]))
        scores = [record["agreement"] for record in rightly_predicted if "agreement" in record]
        if not scores:
            return ""
        means.append(np.mean(scores))
    return f"{np.mean(means):.3f}"


def print_sets(ledger):
    rows, shares = [], []
    for name in SETS:
        if not (samples := ledger.shared(name, [*RANKINGS, SUMS])):
            continue
        drops = {method: values(samples, method, "drop") for method in RANKINGS}
        shares.append(np.mean(drops["relevance"]) / np.mean(drops["occlusion"]))
        by_class = np.concatenate([correlations(sample[SUMS]) for sample in samples])
        rows.append(
            [
                name,
                " + ".join(str(len(sample[SUMS])) for sample in samples),
                *map(mean_and_error, drops.values()),
                f"{shares[-1]:.2f}",
                f"{by_class.mean():.2f} ({by_class.min():.2f} to {by_class.max():.2f})",
                f"{sum(values(samples, 'relevance', 'seconds')) / sum(values(samples, SUMS, 'seconds')):.1f}",
            ]
        )
    drop_titles = [f"drop: {method}" for method in RANKINGS]
    last_titles = ["share of occlusion's", "correlation", "time ÷ a prediction's"]
    print_table(["set", "rows in each sample", *drop_titles, *last_titles], rows)
    if shares:
        print(f"The mean share of occlusion's drop, over {len(shares)} sets, is {np.mean(shares):.3f}.\n")


def print_methods(ledger, name, methods):
    if not (samples := ledger.shared(name, [*methods, SUMS])):
        return
    texts, marked = (len(values(samples, "relevance", key)) for key in KEYS)
    print(f"{name}: {texts} rows in {len(samples)} samples, {marked} of them with marked spans\n")
    rows = [
        [
            method,
            mean_and_error(values(samples, method, "drop")),
            mean_and_error(values(samples, method, "agreement")),
            agreement_where_right(samples, method),
            *(mean_and_error(values(samples, "relevance", key) - values(samples, method, key)) for key in KEYS),
            f"{1000 * np.mean(values(samples, method, 'seconds')):.0f}",
        ]
        for method in methods
    ]
    leads = [f"relevance's lead in {key}" for key in KEYS]
    print_table(["ranked by", *KEYS, "agreement where right", *leads, "CPU ms a text"], rows)


def main():
    parser = parser_of(__doc__)
    parser.add_argument("data", type=Path, help="holds suite/ and field/")
    parser.add_argument("out", type=Path)
    parser.add_argument("--sets", nargs="*", choices=SETS, default=list(SETS), help="none, to print the tables alone")
    parser.add_argument("--samples", type=int, default=3)
    parser.add_argument("--labels", type=int, default=300)
    parser.add_argument("--rows", type=int, default=200)
    parser.add_argument(
        "--longest", type=int, default=10**9, help="put off rows of more tokens: occlusion costs their number squared"
    )
    parser.add_argument("--peers", action="store_true", help="also integrated gradients and SHAP, for short texts")
    options = parser.parse_args()

    options.out.mkdir(parents=True, exist_ok=True)
    ledger = Ledger(options.out / "measurements.jsonl")
    for sample in range(options.samples):
        for name in options.sets:
            measure(options, ledger, name, sample)
    print_sets(ledger)
    print_methods(ledger, "tweet_rationales", list(RANKINGS))
    for name in SETS:
        print_methods(ledger, name, [*RANKINGS, *PEERS])
