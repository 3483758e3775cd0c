"""An adapter's batches and loss."""

from collections import Counter

import pytest
import torch
from torch.nn import functional

from branchfit.fitting.adapter import AdapterJob, new_adapter
from branchfit.fitting.examples import Examples
from branchfit.fitting.schedule import AdapterSpec
from branchfit.tasks.multi_label import MultiLabel
from branchfit.tasks.regression import Regression
from branchfit.tasks.single_label import SingleLabel


def job(targets, names=(), steps="auto"):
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
    large = job(torch.arange(50_000) % 2)
    assert (len(large.batches), len(large.documents)) == (300, 4000)


def test_every_task_shares_each_row_out_among_groups():
    flags = torch.tensor([[1, 1], [0, 0], [0, 1]]).bool()
    assert MultiLabel(labels=("a", "b")).memberships(flags).tolist() == [[0.5, 0.5, 0], [0, 0, 1], [0, 1, 0]]
    shares = Regression().memberships(torch.tensor([1e9, 1.0, 2, 2, 3]))
    torch.testing.assert_close(shares.sum(1), torch.ones(5))
    assert shares.argmax(1).tolist() == [4, 0, 2, 2, 3]


@pytest.mark.parametrize(("layers", "width", "rank"), [(6, 384, 4), (12, 384, 4), (12, 768, 2), (24, 1024, 1)])
def test_the_rank_falls_as_the_encoder_grows(layers, width, rank):
    targets = {str(number): (width, width) for number in range(2 * layers)}
    assert new_adapter(AdapterSpec(), targets, 0).layout.rank == rank
