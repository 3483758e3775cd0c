"""Seeded logits and targets for each task, with the cases that scores get wrong."""

import random

import torch

from branchfit.tasks.multi_label import MultiLabel
from branchfit.tasks.regression import Regression
from branchfit.tasks.single_label import SingleLabel

KINDS = ("single_label", "multi_label", "regression")


def scored_rows(kind, seed):
    """A task, logits and targets: with ties, absent and unseen classes, and logits that look like probabilities."""
    choose = random.Random(seed).choice
    generator = torch.Generator().manual_seed(seed)
    rows = choose([1, 2, 7, 60, 300])
    if kind == "regression":
        scale, offset = choose([(1, 0), (1e-6, 0), (1e9, 0), (1, 5000), (0, 3)])
        values = torch.randn(rows, generator=generator).round(decimals=choose([0, 3]))
        guesses = values + choose([0, 1e-3, 1]) * torch.randn(rows, generator=generator)
        return Regression(), (scale * guesses + offset)[:, None], scale * values + offset
    n_labels = choose([2, 2, 5, 30] if kind == "single_label" else [1, 2, 5, 30])
    labels = tuple(map(str, range(n_labels)))
    n_true = choose([1, n_labels, n_labels, n_labels + 2])
    logits = choose([1, 3, 500]) * torch.randn(rows, n_labels, generator=generator)
    logits = choose([logits, logits, logits.round(), logits.sigmoid(), 0 * logits - 1])
    weights = choose([None, {"0": 3.0}])
    if kind == "multi_label":
        targets = torch.rand(rows, max(n_labels, n_true), generator=generator) < choose([0, 0.05, 0.4, 0.4])
        return MultiLabel(labels=labels, threshold=choose([None, 0.3]), class_weights=weights), logits, targets
    binary = {"positive_label": "1", "threshold": choose([None, 0.3])} if n_labels == 2 else {"threshold": None}
    targets = torch.randint(n_true, (rows,), generator=generator)
    return SingleLabel(labels=labels, class_weights=weights, **binary), logits, targets
