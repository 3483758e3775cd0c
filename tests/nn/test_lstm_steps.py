"""The LSTM that trains a token at a time agrees with the fused one."""

import pytest
import torch

from branchfit.nn import lstm
from branchfit.nn.dropout import Dropouts
from branchfit.nn.kernels.bf16 import has_bf16
from branchfit.nn.kernels.lstm_steps import stepped_lstm
from branchfit.nn.lstm import LstmLayer, LstmStack, run_window

pytestmark = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")


def fused(inputs, hidden, cell, weights):
    return torch.lstm(inputs, (hidden[None], cell[None]), weights, True, 1, 0.0, True, False, True)


@pytest.mark.parametrize(("rows", "tokens"), [(1, 1), (3, 7)])
def test_results_and_gradients_are_the_fused_kernels(rows, tokens):
    torch.manual_seed(0)
    weights = list(LstmLayer(5, 6).parameters())
    given = [torch.randn(shape, requires_grad=True) for shape in ((rows, tokens, 5), (rows, 6), (rows, 6))]
    ours, theirs = stepped_lstm(*given, weights), fused(*given, weights)
    torch.testing.assert_close(ours, theirs)
    upstream = [torch.randn(result.shape) for result in theirs]
    torch.testing.assert_close(*(torch.autograd.grad(own, [*given, *weights], upstream) for own in (ours, theirs)))


@pytest.mark.skipif(not has_bf16(), reason="needs a CPU with bf16")
def test_only_a_large_layer_in_bf16_is_stepped_and_its_gradients_stay_near_fp32s(monkeypatch):
    torch.manual_seed(0)
    stack, inputs, stepped = LstmStack([400, 600, 8]), torch.randn(3, 20, 400), []
    monkeypatch.setattr(lstm, "stepped_lstm", lambda *given: stepped.append(given[1].shape) or stepped_lstm(*given))
    gradients = []
    for half in (False, True):
        with torch.autocast("cpu", torch.bfloat16, enabled=half):
            outputs, _ = run_window(inputs, stack.initial_state(3), stack.draw(3, Dropouts()))
        gradients.append(torch.autograd.grad(outputs[-1].float().square().sum(), list(stack.parameters())))
    assert stepped == [(3, 600)]
    assert max((near - exact).norm() / exact.norm() for exact, near in zip(*gradients, strict=True)) < 0.03
