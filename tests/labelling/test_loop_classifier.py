"""The loop's classifier, on states in memory."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from branchfit.fitting.parts.weighing import Embedded
from branchfit.labelling.classifier import FeatureSpace, Learner
from branchfit.labelling.pool import new_task

CLASSES = torch.arange(120) % 4
DIRECTIONS = torch.eye(4, 16)
NAMES = Embedded(DIRECTIONS, [np.array([900 + label], np.int32) for label in range(4)])
NOISE = torch.randn(120, 16, generator=torch.Generator().manual_seed(0))
TEXTS = Embedded(NOISE + 5 * DIRECTIONS[CLASSES], list(np.random.default_rng(0).integers(50, size=(120, 6))))


def logits(rows, names=NAMES, texts=TEXTS):
    learner = Learner(new_task("single_label", "abcd"), FeatureSpace.of(texts), names)
    return learner.fit(texts.at(rows), CLASSES[list(rows)]).logits(texts)


@pytest.mark.parametrize("rows", [[], [0, 1, 4, 5, 8, 9]], ids=["no label", "two classes"])
def test_a_class_with_no_label_is_found_by_its_name(rows):
    assert (logits(rows).argmax(1) == CLASSES)[CLASSES > 1].float().mean() > 0.8


def test_it_learns_with_no_names_and_no_ngram_that_two_texts_share():
    texts = Embedded(TEXTS.means, list(np.arange(120)[:, None]))
    assert not logits([], NAMES.at([]), texts).diff().any()
    assert (logits(range(20), NAMES.at([]), texts).argmax(1) == CLASSES).float().mean() > 0.9


def test_threads_get_what_they_get_alone_and_draw_no_random_number():
    state = torch.get_rng_state()
    samples = [range(start, start + 20) for start in range(0, 80, 10)]
    with ThreadPoolExecutor(8) as threads:
        together = list(threads.map(logits, samples))
    assert all(map(torch.equal, together, map(logits, samples)))
    assert torch.equal(state, torch.get_rng_state())
