"""The bf16 kernels of a frozen transformer give what PyTorch's own do."""

import copy

import pytest
import torch
from support.encoder_zoo import DEPTH, pretrained, saved
from torch.nn import functional

from branchfit.features.compute import Compute
from branchfit.nn.encoders.base import LayerSelection
from branchfit.nn.kernels import transformer as hub_kernels
from branchfit.nn.kernels.bf16 import has_bf16
from branchfit.nn.kernels.transformer import FrozenKernels, gains_by_kernels

pytestmark = pytest.mark.skipif(not has_bf16(), reason="needs a CPU with bf16")
BF16 = Compute.choose("cpu", "bf16")
PADDING = (torch.arange(130) < torch.tensor([[130], [70], [0]]))[:, None, None]


@pytest.fixture
def kernels_run(monkeypatch):
    calls = set()
    for name in ("_linear", "_attention"):
        kernel = getattr(hub_kernels, name)
        monkeypatch.setattr(hub_kernels, name, lambda *a, name=name, run=kernel, **k: calls.add(name) or run(*a, **k))
    return calls


@pytest.mark.parametrize(
    ("options", "ours"),
    [
        ({}, True),
        ({"attn_mask": PADDING, "scale": 0.1, "dropout_p": 0.0, "is_causal": False}, True),
        ({"attn_mask": torch.ones(130, 130, dtype=torch.bool).tril()}, True),
        ({"is_causal": True}, False),
        ({"attn_mask": torch.linspace(-3, 3, 130)[None]}, False),
    ],
    ids=["plain", "padded", "one_mask_for_all", "causal", "biased"],
)
def test_attention_is_pytorchs(kernels_run, options, ours):
    inputs = torch.randn(3, 3, 2, 130, 16, generator=torch.Generator().manual_seed(0))
    with BF16.autocast(), FrozenKernels():
        found = functional.scaled_dot_product_attention(*inputs, **options)
    exact = functional.scaled_dot_product_attention(*inputs, **options)
    torch.testing.assert_close(found[:2].float(), exact[:2], atol=0.03, rtol=0)
    assert found.isfinite().all() and bool(kernels_run) == ours


def test_neither_a_large_part_that_all_keys_share_nor_padding_costs_precision():
    queries, keys, values = torch.randn(3, 1, 2, 130, 16, generator=torch.Generator().manual_seed(0)).bfloat16()
    real = torch.arange(130) < 50
    inputs = queries, keys + torch.where(real, 40, -100)[:, None], values
    with BF16.autocast(), FrozenKernels():
        found = functional.scaled_dot_product_attention(*inputs, attn_mask=real[None])
    exact = functional.scaled_dot_product_attention(*(part.float() for part in inputs), attn_mask=real[None])
    torch.testing.assert_close(found.float(), exact, atol=0.02, rtol=0)


def test_products_that_need_fp32_or_whose_weights_train_are_left_alone(kernels_run):
    layer, values = torch.nn.Linear(8, 8).requires_grad_(False), torch.ones(2, 8)
    with BF16.autocast(), FrozenKernels():
        with torch.autocast("cpu", enabled=False):
            assert layer(values).dtype == torch.float32
        assert layer.requires_grad_()(values).requires_grad
    assert not kernels_run


def test_gradients_pass_through_fixed_weights_and_attention(kernels_run):
    layer, values = torch.nn.Linear(16, 16).requires_grad_(False), torch.randn(2, 2, 9, 16, requires_grad=True)

    def gradient():
        own = layer(values)
        attended = functional.scaled_dot_product_attention(own, own, own, attn_mask=torch.linspace(-3, 3, 9)[None])
        return torch.autograd.grad(attended.float().square().sum(), values)[0]

    exact = gradient()
    with BF16.autocast(), FrozenKernels():
        assert (gradient() - exact).norm() < 0.03 * exact.norm()
    assert kernels_run


@pytest.mark.parametrize("name", ["masked", "causal"])
def test_only_a_frozen_encoder_takes_them_and_keeps_its_states(tmp_path_factory, monkeypatch, kernels_run, name):
    monkeypatch.setattr(hub_kernels, "_FEWEST_TOKENS", 1)
    monkeypatch.setattr(torch.cpu, "_is_amx_tile_supported", lambda: False)
    encoder = saved(pretrained(tmp_path_factory, name)).load().eval()
    reading = (
        torch.arange(100, 140).view(2, 20),
        torch.arange(20) < torch.tensor([[20], [17]]),
        LayerSelection((DEPTH - 1,)),
    )
    with torch.no_grad(), BF16.autocast():
        assert gains_by_kernels(BF16.device)
        encoder(*reading)
    BF16.prepare_frozen(encoder, encoder.vocab_size)
    (exact,) = encoder(*reading)
    assert not kernels_run
    with BF16.autocast():
        (found,) = encoder(*reading)
        assert torch.equal(copy.deepcopy(encoder)(*reading)[0], found)
    assert "_attention" in kernels_run and "_linear" in kernels_run
    assert (found - exact).norm() < 0.02 * exact.norm()
