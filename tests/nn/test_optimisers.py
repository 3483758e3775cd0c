import pytest
import torch

from branchfit.nn import optimisers


@pytest.mark.parametrize(("name", "options"), [("AdamW", {"fused": True}), ("AdamW", {}), ("LBFGS", {"max_iter": 3})])
def test_they_take_pytorchs_own_steps(name, options):
    def descend(kind):
        weights = torch.arange(5.0, requires_grad=True)
        optimiser = kind([weights], lr=0.1, **options)

        def evaluate():
            optimiser.zero_grad()
            (loss := (weights - 2).cosh().sum()).backward()
            return loss

        for _ in range(3):
            optimiser.step(evaluate)
        return weights.detach()

    ours = descend(getattr(optimisers, name))
    assert torch.equal(ours, descend(getattr(torch.optim, name))) and not torch.equal(ours, torch.arange(5.0))
