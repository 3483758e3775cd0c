"""The scores are scikit-learn's, whether of a whole set, of batches or of several ranks."""

import json
import math
import pickle
from datetime import timedelta

import numpy as np
import pytest
import torch
from sklearn import metrics as reference
from support.scored_rows import KINDS, scored_rows

from branchfit.tasks.single_label import SingleLabel


def reference_scores(task, logits, targets):
    if task.kind == "regression":
        pair = (targets.double(), logits[:, 0].double())
        scores = {"mae": reference.mean_absolute_error(*pair), "rmse": reference.root_mean_squared_error(*pair)}
        return scores | ({"r2": reference.r2_score(*pair)} if len(targets.unique()) > 1 else {})
    probabilities = task.probabilities(logits.double()).numpy()
    decided = task.chosen(logits).numpy()
    targets = targets.numpy()
    if task.kind == "single_label":
        true = targets[:, None] == np.arange(len(task.labels))
        confidence = probabilities.max(1)
        bins = np.digitize(confidence, torch.linspace(0, 1, 16, dtype=torch.float64))
        gaps = np.bincount(bins, confidence - (probabilities.argmax(1) == targets))
        scores = {"calibration_error": np.abs(gaps).sum() / len(targets)}
        present = None
    else:
        # scikit-learn takes a single column for two classes.
        true = targets = np.pad(targets, [(0, 0), (0, 1)])
        decided = np.pad(decided, [(0, 0), (0, true.shape[1] - decided.shape[1])])
        scores = {"micro_f1": reference.f1_score(true, decided, average="micro", zero_division=0)}
        present = (true | decided).any(0).nonzero()[0].tolist() or [0]
    scores["accuracy"] = reference.accuracy_score(targets, decided)
    scores["macro_f1"] = reference.f1_score(targets, decided, labels=present, average="macro", zero_division=0)
    ranked = [1] if getattr(task, "positive_label", None) else range(len(task.labels))
    areas = [reference.average_precision_score(true[:, at], probabilities[:, at]) for at in ranked if true[:, at].any()]
    return scores | ({"average_precision": np.mean(areas)} if areas else {})


def defined(computed):
    return {name: float(score) for name, score in computed.items() if not math.isnan(score)}


def close_to(scores):
    return pytest.approx(scores, rel=1e-6, abs=1e-6)


@pytest.mark.filterwarnings("ignore:::sklearn", "error:::torchmetrics")
@pytest.mark.parametrize("kind", KINDS)
def test_the_scores_are_scikit_learn_s(kind):
    for seed in range(80):
        task, logits, targets = scored_rows(kind, seed)
        assert task.metrics(logits, targets) == close_to(reference_scores(task, logits, targets)), seed


@pytest.mark.parametrize("kind", KINDS)
def test_a_collection_gives_the_scores_of_all_its_batches_in_each_epoch(kind):
    for seed in range(20):
        task, logits, targets = scored_rows(kind, seed)
        collection = pickle.loads(pickle.dumps(task.metric_collection()))
        for epoch_logits in (logits, -logits):
            for batch in torch.arange(len(targets)).split(32):
                collection.update(epoch_logits[batch], targets[batch])
            assert defined(collection.compute()) == close_to(task.metrics(epoch_logits, targets)), seed
            collection.reset()


def test_the_most_classes_are_scored_without_a_table_of_their_pairs():
    task = SingleLabel(labels=tuple(map(str, range(10_000))), threshold=None)
    targets = torch.arange(20)
    with torch.profiler.profile(profile_memory=True) as profile:
        scores = task.metrics(task.certain_logits(targets), targets)
    assert scores["macro_f1"] == scores["average_precision"] == 1
    assert max(event.cpu_memory_usage for event in profile.events()) < 10_000_000


def score_on_a_rank(rank, folder):
    address = (folder / "store").as_uri()
    torch.distributed.init_process_group("gloo", address, timedelta(seconds=60), world_size=2, rank=rank)
    results = []
    for kind in KINDS:
        for seed in range(8):
            task, logits, targets = scored_rows(kind, seed)
            alone = task.metrics(logits, targets) if rank == 0 else None
            collection = task.metric_collection()
            # The shares are uneven, and a set of one batch leaves the second rank with none.
            for batch in torch.arange(len(targets)).split(50)[rank::2]:
                collection.update(logits[batch], targets[batch])
            results.append((alone, defined(collection.compute())))
    (folder / f"{rank}.json").write_text(json.dumps(results))
    torch.distributed.destroy_process_group()


@pytest.mark.slow
def test_two_ranks_get_the_scores_that_one_of_them_computes_alone(tmp_path):
    torch.multiprocessing.spawn(score_on_a_rank, (tmp_path,), nprocs=2)
    first, second = (json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(2))
    for (alone, on_first), (_, on_second) in zip(first, second, strict=True):
        assert on_first == on_second == close_to(alone)
