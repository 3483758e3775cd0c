"""The scores of all resamples at once are those that torchmetrics gives for each."""

import pytest
import torch
from support.scored_rows import KINDS, scored_rows

from branchfit.evaluation import bootstrap


@pytest.mark.parametrize("kind", KINDS)
def test_each_resample_has_the_scores_of_the_rows_that_it_drew(kind):
    for seed in range(40):
        task, logits, targets = scored_rows(kind, seed)
        groups = [row % 40 for row in range(len(targets))]
        [counts] = bootstrap.draws(groups, 4, len(set(groups)))
        resampled = bootstrap.resampled_scores(task, logits, targets, counts.split(3, dim=1))
        for at, row_counts in enumerate(counts.T):
            drawn = torch.repeat_interleave(row_counts.long())
            scores = task.metrics(logits[drawn], targets[drawn])
            for name in set(task.headline) - {"accuracy"}:
                expected = pytest.approx(scores.get(name, torch.nan), rel=1e-6, abs=1e-6, nan_ok=True)
                assert float(resampled[name][at]) == expected, (seed, name)


def test_a_group_is_drawn_whole_and_batches_do_not_change_the_draws(monkeypatch):
    groups = [7, 3, 7, 9, 3, 7]
    [counts] = bootstrap.draws(groups, 50, 3)
    assert torch.equal(counts, counts[[0, 1, 0, 3, 1, 0]])
    assert counts[[0, 1, 3]].sum(0).tolist() == [3] * 50
    monkeypatch.setattr(bootstrap, "_MOST_COUNTS", 40)
    assert torch.equal(torch.cat(list(bootstrap.draws(groups, 50, 3)), 1), counts)
