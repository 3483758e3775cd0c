import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import average_precision_score

from branchfit.tasks.ranking import average_precision


@given(st.lists(st.tuples(st.integers(0, 5), st.booleans()), max_size=30), st.integers(0, 5))
def test_average_precision_is_scikit_learns_with_ties_too(rows, score):
    scores, truth = map(torch.tensor, zip(*rows, (score, True), strict=True))
    assert average_precision(scores / 5, truth).item() == pytest.approx(average_precision_score(truth, scores))
