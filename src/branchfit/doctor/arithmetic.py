"""Checks of what a device computes, on a tiny LSTM and a tiny transformer with random weights."""

import copy
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from branchfit.doctor.check import Finding, Site, failed, passed
from branchfit.features.compute import Compute
from branchfit.features.pooling import pooled_vectors
from branchfit.features.states import LiveStates
from branchfit.nn.dropout import Dropouts
from branchfit.nn.encoders.awd_lstm import AwdLstm, AwdLstmSpec
from branchfit.nn.encoders.base import Encoder
from branchfit.nn.encoders.hub import HubEncoder, HubSpec
from branchfit.nn.heads.branching import BranchingSpec
from branchfit.nn.layers import LayersSpec
from branchfit.nn.readout import Readout

_VOCABULARY, _WIDTH, _TEXTS, _TOKEN_BUDGET = 100, 32, 8, 64
_DROPOUTS = Dropouts(embedding=0.1, input=0.3, weight=0.3, hidden=0.3)
# Shares of a norm. In training, cuDNN's fp32 multiplies in TF32, which has fp16's digits.
_TOLERANCES = {"fp32": 0.02, "fp16": 0.05, "bf16": 0.15}
_EXACT = Compute.choose("cpu", "fp32")
_FIX = "set trainer.precision=fp32, or try another release of torch"


def precisions(site: Site) -> Finding:
    found = []
    for name, encoder, compute in _cases(site):
        error = _distance(_step(encoder, compute)[0], _step(encoder, _EXACT)[0])
        if not error <= _TOLERANCES[compute.precision]:
            return failed(f"{name}'s states in {compute.precision} are {error:.0%} away from the CPU's: {_FIX}")
        found.append(f"{name} trains in {compute.precision}, within {error:.1%} of fp32 on the CPU")
    return passed("; ".join(found))


def gradients(site: Site) -> Finding:
    worst = 0.0
    for name, encoder, compute in _cases(site):
        expected, tolerance = _step(encoder, _EXACT)[1], _TOLERANCES[compute.precision]
        errors = [_distance(_step(encoder, compute, recompute)[1], expected) for recompute in (False, True)]
        if not errors[0] <= tolerance:
            return failed(f"{name}'s in {compute.precision} are {errors[0]:.0%} away from the CPU's: {_FIX}")
        # Devices draw different dropout masks, so with dropout a device is held against itself.
        errors.append(_distance(*(_step(encoder, compute, recompute, _DROPOUTS)[1] for recompute in (True, False))))
        if not all(error <= tolerance for error in errors):
            return failed(
                f"{name}'s change by {max(errors):.0%} when activations are recomputed: "
                "keep trainer.accumulate_grad_batches=1 for classifiers, or try another release of torch"
            )
        worst = max(worst, *errors)
    return passed(f"within {worst:.1%} of the CPU's, with and without recomputation")


def _cases(site: Site) -> Iterator[tuple[str, Encoder, Compute]]:
    sizes = {"hidden_size": _WIDTH, "intermediate_size": _WIDTH, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = {"model_type": "bert", "vocab_size": _VOCABULARY, **sizes}
    hub = HubSpec(kind="hub", config=config, objective="masked", window=64, opening=(1,), closing=(), mask=None)
    encoders: dict[str, Encoder] = {
        "an LSTM": AwdLstm(AwdLstmSpec(embedding=_WIDTH, hidden=_WIDTH, layers=2), _VOCABULARY),
        "a transformer": HubEncoder(hub, _VOCABULARY),
    }
    # int8 takes no gradients.
    compute = site.compute.in_floats
    for name, encoder in encoders.items():
        generator = torch.Generator().manual_seed(0)
        for weight in encoder.parameters():
            torch.nn.init.normal_(weight, std=0.2, generator=generator)
        yield name, encoder, compute.suited_to(encoder.spec)


def _step(
    encoder: Encoder, compute: Compute, recompute: bool = False, dropouts: Dropouts | None = None
) -> tuple[Tensor, Tensor]:
    """The pooled vectors and the encoder's gradient, by the code of a classifier's training step."""
    encoder = copy.deepcopy(encoder).to(compute.device)
    encoder.set_dropouts(dropouts or Dropouts())
    readout = Readout(LayersSpec(standardise=False), BranchingSpec(), encoder.widths, 2, drop_mult=0)
    random = np.random.default_rng(0)
    tokens = [random.integers(2, _VOCABULARY, 8 + 3 * text, np.int32) for text in range(_TEXTS)]
    states = LiveStates(tokens, encoder.train(), [readout.selection], compute, _TOKEN_BUDGET)
    torch.manual_seed(0)
    (vectors,) = pooled_vectors(states, range(_TEXTS), [readout.to(compute.device)], recompute)
    vectors.square().sum().backward()
    gradient = torch.cat([weight.grad.flatten() for weight in encoder.parameters() if weight.grad is not None])
    return vectors.detach().cpu(), gradient.cpu()


def _distance(found: Tensor, expected: Tensor) -> float:
    return float((found - expected).norm() / expected.norm())
