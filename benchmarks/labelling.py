"""The labelling loop, with a set's true labels in the person's place, and the audit, with planted mistakes.

    python -m benchmarks labelling DATA/suite loop
    python -m benchmarks labelling DATA/suite audit

The loop is the page's own. It refits after every 5 labels, or 10 with many classes, where the page refits after each.
The pool is 3,000 training rows, and accuracy is that of the loop's model on up to 1,000 test rows, whichever way its
rows were found. --peers needs small-text and cleanlab, which get logistic regression on the same mean states.
"""

import tempfile
import warnings
from pathlib import Path
from statistics import fmean

import numpy as np
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import average_precision_score
from sklearn.model_selection import KFold, cross_val_predict

from benchmarks.common.options import parser_of
from benchmarks.common.tables import print_by_set
from benchmarks.suite.cells import GROUPS, MANY_CLASSES, MOST_SCORED, shuffled
from branchfit.labelling.classifier import FeatureSpace, Learner
from branchfit.labelling.doubts import find_doubts
from branchfit.labelling.embedding import Embedder
from branchfit.labelling.encoded import EncodedPool
from branchfit.labelling.labels import AddClass, SetLabel
from branchfit.labelling.loop import Loop
from branchfit.labelling.pool import Pool, text_key
from branchfit.labelling.project import Project
from branchfit.nn.terms import unit_centred

POOL, AUDITED, WRONG_SHARE = 3000, 1000, 0.1


class Set:
    def __init__(self, folder: Path, pretrained: str, budget: int | None) -> None:
        rows = shuffled(folder / "train.parquet", "pool")[:POOL]
        self.folder, self.pool = folder, Pool.of(enumerate((row.text,) for row in rows), {})
        truth = {text_key((row.text,)): row.label for row in reversed(rows)}
        self.truth = np.array([truth[key] for key in self.pool.keys])
        self.classes = dict.fromkeys(sorted(set(self.truth.tolist())), "")
        self.texts = EncodedPool(self.pool, Embedder(pretrained, self.pool.documents), "single_label")
        while not self.texts.complete:
            self.texts.encode_more()
        self.learner, self.rows = self.texts.learner(self.classes), range(len(self.truth))
        self.embedded = self.texts.texts(self.rows)
        self.budget = budget or (400 if len(self.classes) > MANY_CLASSES else 200)

    def vectors(self, embedded) -> np.ndarray:
        return unit_centred(embedded.means, self.learner.space.centre).numpy()

    def accuracy(self, rows, embedded, truth) -> float:
        task = self.learner.task
        classifier = self.learner.fit(self.texts.texts(rows), task.targets(self.truth[rows].tolist()))
        return 100 * float(np.mean(np.array(task.decide(classifier.logits(embedded))) == truth))


def label_in_the_loop(dataset: Set, seed: int) -> Loop:
    with tempfile.TemporaryDirectory() as scratch, Project.open(Path(scratch)) as project:
        loop = Loop(project, dataset.texts, seed)
        for name in dataset.classes:
            loop.act("person", AddClass(name=name))
        for count in range(dataset.budget):
            if count % (dataset.budget // 40) == 0:
                loop.refit()
            row, origin = loop.next_turn("person")
            loop.act("person", SetLabel(keys=(dataset.pool.keys[row],), cell=str(dataset.truth[row]), origin=origin))
        loop.rescore()
        return loop


def breaking_ties(dataset: Set, seed: int) -> tuple[list[int], object]:
    """It starts from a random tenth of its budget, and asks as often as the loop refits."""
    from small_text import BreakingTies, PoolBasedActiveLearner, SklearnClassifierFactory, SklearnDataset

    numbers, step = np.searchsorted(list(dataset.classes), dataset.truth), dataset.budget // 40
    factory = SklearnClassifierFactory(LogisticRegression(C=30, max_iter=200), len(dataset.classes))
    data = SklearnDataset(dataset.vectors(dataset.embedded), numbers, target_labels=np.arange(len(dataset.classes)))
    order = np.random.default_rng(seed).permutation(len(numbers))
    # Its classifier needs a row of every class, which is a head start that the loop does not get.
    firsts = order[np.unique(numbers[order], return_index=True)[1]]
    start = np.array(list(dict.fromkeys([*firsts, *order]))[: max(dataset.budget // 10, len(firsts))])
    learner = PoolBasedActiveLearner(factory, BreakingTies(), data)
    learner.initialize_data(start, numbers[start])
    while (left := dataset.budget - len(learner.indices_labeled)) > 0:
        learner.update(numbers[learner.query(num_samples=min(step, left))])
    return learner.indices_labeled.tolist(), learner.classifier.model


def loop_figures(dataset: Set, seeds: range, peers: bool) -> list[dict[str, float]]:
    test = shuffled(dataset.folder / "test.parquet", "test")[:MOST_SCORED]
    embedded = dataset.texts.embedder.embed([(row.text,) for row in test], keep=True)
    truth = np.array([row.label for row in test])
    runs = []
    for seed in seeds:
        loop, order = (
            label_in_the_loop(dataset, seed),
            np.random.default_rng([seed, 1]).permutation(len(dataset.rows)).tolist(),
        )
        chosen, estimate = list(loop.snapshot().labels), loop.score.curve[-1]
        true = dataset.accuracy(chosen, dataset.embedded, dataset.truth)
        figures = {
            "chosen": dataset.accuracy(chosen, embedded, truth),
            "random": dataset.accuracy(order[: dataset.budget], embedded, truth),
            "twice as many": dataset.accuracy(order[: 2 * dataset.budget], embedded, truth),
            "covered": 100 * (100 * estimate.low <= true <= 100 * estimate.high),
            "estimate − truth": 100 * estimate.accuracy - true,
            "width": 100 * (estimate.high - estimate.low),
        }
        if peers:
            rows, model = breaking_ties(dataset, seed)
            guesses = np.array(list(dataset.classes))[model.predict(dataset.vectors(embedded))]
            figures["small-text"] = 100 * np.mean(guesses == truth)
            figures["its rows, our model"] = dataset.accuracy(rows, embedded, truth)
        runs.append(figures)
    return runs


def audit_figures(dataset: Set, seeds: range, peers: bool) -> list[dict[str, float]]:
    runs, names = [], np.array(list(dataset.classes))
    for seed in seeds:
        random = np.random.default_rng(seed)
        rows = random.permutation(len(dataset.rows))[:AUDITED].tolist()
        wrong = np.arange(len(rows)) < WRONG_SHARE * len(rows)
        shifts = wrong * random.integers(1, len(names), len(rows))
        numbers = (np.searchsorted(names, dataset.truth[rows]) + shifts) % len(names)
        documents, texts = [dataset.pool.documents[row] for row in rows], dataset.texts.texts(rows)
        # As `branchfit audit` would, it sees these texts alone.
        learner = Learner(dataset.learner.task, FeatureSpace.of(texts), dataset.texts.embedder.names(dataset.classes))
        doubts = find_doubts(learner, documents, texts, names[numbers].tolist())
        figures = {"audit": 100 * average_precision_score(wrong, doubts.scores)}
        if peers:
            figures["cleanlab"] = 100 * average_precision_score(
                wrong, -cleanlab_quality(unit_centred(texts.means, learner.space.centre).numpy(), numbers)
            )
        runs.append(figures)
    return runs


def cleanlab_quality(vectors, numbers):
    """Its default score, from out-of-fold probabilities at the strength that predicts the given labels best."""
    from cleanlab.rank import get_label_quality_scores

    numbers, folds = np.unique(numbers, return_inverse=True)[1], KFold(5, shuffle=True, random_state=0)
    tries = [
        cross_val_predict(LogisticRegression(C=C), vectors, numbers, cv=folds, method="predict_proba")
        for C in (1, 5, 30)
    ]
    best = max(tries, key=lambda odds: np.log(odds[np.arange(len(odds)), numbers] + 1e-9).sum())
    return get_label_quality_scores(numbers, best / best.sum(1, keepdims=True))


def main() -> None:
    parser = parser_of(__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("work", choices=["loop", "audit"])
    parser.add_argument("--sets", nargs="+", default=GROUPS["ten"])
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--budget", type=int, help="labels, from 40; 200 by default, or 400 with many classes")
    parser.add_argument("--pretrained", default="auto")
    parser.add_argument("--peers", action="store_true")
    options = parser.parse_args()
    # scikit-learn takes 77 classes in 80 rows for a regression.
    warnings.filterwarnings("ignore", "The number of unique classes")
    measure = loop_figures if options.work == "loop" else audit_figures

    def means_of(name: str) -> dict[str, float]:
        runs = measure(
            Set(options.data / name, options.pretrained, options.budget), range(options.seeds), options.peers
        )
        return {key: fmean(run[key] for run in runs) for key in runs[0]}

    print_by_set((name, means_of(name)) for name in options.sets)
