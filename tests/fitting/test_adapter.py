"""An adapter's batches and loss."""

from collections import Counter

import pytest
import torch
from torch.nn import functional

from branchfit.fitting.adapter import (
    AdapterJob,
    adapted_layers,
    adapter_steps,
    has_many_rows,
    is_worth_training,
    new_adapter,
)
from branchfit.fitting.examples import Examples
from branchfit.fitting.schedule import AdapterSpec
from branchfit.tasks.multi_label import MultiLabel
from branchfit.tasks.regression import Regression
from branchfit.tasks.single_label import SingleLabel


def job(targets, names=(), steps=5):
    task = SingleLabel(labels=tuple(map(str, range(int(targets.max()) + 1))))
    return AdapterJob(None, task, Examples(range(len(targets)), targets), names, steps, seed=0)


def test_the_loss_leaves_each_text_out_of_its_own_classes_centre():
    targets, bank = torch.arange(12) % 3, torch.randn(15, 5, generator=torch.Generator().manual_seed(0))
    batch, means = [0, 4, 13], torch.randn(3, 5, generator=torch.Generator().manual_seed(1))
    loss, updated = job(targets, names=[12, 13, 14]).loss(batch, means, bank)

    assert torch.equal(updated[batch], means) and torch.equal(updated[1], bank[1])
    classes, unit = torch.arange(15) % 3, functional.normalize(updated)
    vectors = functional.normalize(unit - unit[:12].mean(0))
    cosines = [
        [
            torch.cosine_similarity(vectors[row], vectors[(classes == own) & (torch.arange(15) != row)].sum(0), 0)
            for own in range(3)
        ]
        for row in batch
    ]
    torch.testing.assert_close(loss, functional.cross_entropy(torch.tensor(cosines) / 0.3, classes[batch]))


def test_a_rare_class_gets_its_turn_and_no_row_comes_twice_in_a_step():
    targets = (torch.arange(200) < 10).long()
    batches = job(targets, steps=20).batches
    assert len(batches) == 20 and all(len(set(batch)) == len(batch) for batch in batches)
    counts = Counter(int(targets[row]) for batch in batches for row in batch)
    assert counts[1] > 0.8 * counts[0]


def test_the_work_is_bounded_however_many_rows_there_are():
    assert len(job(torch.arange(50_000) % 2).documents) == 16_000
    assert adapter_steps(AdapterSpec(), 1_000_000, True, 1, "normal") == 1000


def test_the_upper_layers_take_half_the_steps_of_all():
    assert adapter_steps(AdapterSpec(), 100, False, 1 / 3, "normal") == 30
    assert adapter_steps(AdapterSpec(), 100, False, 1 / 2, "best") == 60
    assert adapter_steps(AdapterSpec(), 100, False, 1, "normal") == 60


def test_rows_are_many_only_if_they_are_in_every_fold():
    assert has_many_rows(AdapterSpec(), [range(4000)])
    assert not has_many_rows(AdapterSpec(), [range(2933), range(2933), range(2934), range(4400)])
    assert not has_many_rows(AdapterSpec(layers="all"), [range(4000)])


@pytest.mark.parametrize(
    ("layers", "rows", "classes", "effort", "adapted"),
    [
        ("auto", 16, 2, "normal", 4),
        ("auto", 16, 2, "best", 6),
        ("auto", 5000, 6, "normal", 12),
        ("auto", 5000, 77, "normal", 6),
        ("all", 16, 2, "normal", 12),
    ],
)
def test_the_depth_follows_the_rows_the_classes_and_the_effort(layers, rows, classes, effort, adapted):
    assert adapted_layers(AdapterSpec(layers=layers), 12, rows >= 4000, classes, effort) == adapted


def test_many_classes_with_few_rows_get_one_only_if_it_is_asked_for():
    task = SingleLabel(labels=tuple(map(str, range(30))))
    assert not is_worth_training(AdapterSpec(optional=True), task, 150)
    assert is_worth_training(AdapterSpec(optional=True), task, 1500) and is_worth_training(AdapterSpec(), task, 150)


def test_every_task_shares_each_row_out_among_groups():
    flags = torch.tensor([[1, 1], [0, 0], [0, 1]]).bool()
    assert MultiLabel(labels=("a", "b")).memberships(flags).tolist() == [[0.5, 0.5, 0], [0, 0, 1], [0, 1, 0]]
    shares = Regression().memberships(torch.tensor([1e9, 1.0, 2, 2, 3]))
    torch.testing.assert_close(shares.sum(1), torch.ones(5))
    assert shares.argmax(1).tolist() == [4, 0, 2, 2, 3]


@pytest.mark.parametrize(("layers", "width", "rank"), [(2, 384, 12), (12, 384, 4), (12, 768, 2), (24, 1024, 1)])
def test_the_rank_falls_as_the_encoder_grows(layers, width, rank):
    targets = {str(number): (width, width) for number in range(2 * layers)}
    assert new_adapter(AdapterSpec(), targets, 500, 0).layout.rank == rank
