"""The solver that the linear parts, the labelling loop and `audit` share."""

import subprocess
import sys

import pytest
import torch

from branchfit.fitting.parts.linear import BIAS_FEATURE, Likelihood, fit_linear
from branchfit.tasks.multi_label import MultiLabel
from branchfit.tasks.single_label import SingleLabel

LABELS = ("a", "b", "c")


@pytest.mark.parametrize("task", [SingleLabel(labels=LABELS, threshold=None), MultiLabel(labels=LABELS)])
def test_the_solution_minimises_the_stated_loss_under_a_scale_and_a_shift(task):
    generator = torch.Generator().manual_seed(0)
    features = torch.randn(60, 4, generator=generator)
    scores = features[:, :3] + torch.randn(60, 3, generator=generator)
    targets = (scores > 0.5).float() if isinstance(task, MultiLabel) else scores.argmax(1)
    likelihood = Likelihood.of(task, targets, torch.tensor([0.5, 1, 2]), torch.tensor([1, 0, -1.0]))
    weight, bias = (part.requires_grad_() for part in fit_linear(features.matmul, 4, likelihood, C=2, iterations=100))
    penalty = (weight.square().sum() + (bias / BIAS_FEATURE).square().sum()) / 4
    gradients = torch.autograd.grad(likelihood.summed_loss(features @ weight + bias) + penalty, [weight, bias])
    assert weight.abs().max() > 0.5
    assert max(gradient.abs().max() for gradient in gradients) < 0.05


def test_solving_does_not_import_the_compiler():
    script = """
import sys
from branchfit.fitting.parts.linear import minimise
from branchfit.tasks.calibration import most_likely
minimise(lambda weights: (weights - 1).square().sum(), (2, 2), C=1)
most_likely(lambda values: (values - 1).square().sum(), 2)
print(*sys.modules)
"""
    assert "torch._dynamo" not in subprocess.check_output([sys.executable, "-c", script], text=True).split()
