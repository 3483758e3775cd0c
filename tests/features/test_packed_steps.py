"""A branching or hybrid head's training step on short texts, which has no padding."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch

from branchfit.console import progress
from branchfit.core.store import MemoryStore
from branchfit.features.cached import CachedStates
from branchfit.features.compute import Compute
from branchfit.features.pooling import pooled_vectors
from branchfit.features.states import LiveStates
from branchfit.nn.encoders.awd_lstm import AwdLstm, AwdLstmSpec
from branchfit.nn.heads.hybrid import Hybrid, HybridSpec
from branchfit.nn.layers import LayersSpec
from branchfit.nn.readout import Readout

LAYERS, COMPUTE = LayersSpec(kind="mix"), Compute.choose("cpu", "fp32")
STEP = [3, 0, 4, 3, 1]


@pytest.fixture
def live():
    torch.manual_seed(0)
    tokens = [np.random.default_rng(size).integers(20, size=size, dtype=np.int32) for size in (7, 1, 12, 30, 4)]
    encoder = AwdLstm(AwdLstmSpec(embedding=6, hidden=10, layers=2), 20).eval()
    return LiveStates(tokens, encoder, [LAYERS.selection(2)], COMPUTE)


@pytest.mark.parametrize("options", [{}, {"last_token": True}, {"att": None}, {"agg": ()}], ids=str)
def test_its_vectors_and_gradients_are_those_of_padded_texts(live, monkeypatch, options):
    readout = Readout(LAYERS, HybridSpec(**{"att": (4,), "agg": (5, 3)} | options), live.widths, 2, drop_mult=0)
    weights = [weight for name, weight in readout.named_parameters() if name.startswith(("join", "head.a"))]
    for weight in weights:
        torch.nn.init.normal_(weight)

    def step(without):
        with monkeypatch.context() as patch:
            patch.setattr(Hybrid, *without)
            [vectors] = pooled_vectors(live, STEP, [readout])
        return vectors, torch.autograd.grad(vectors.sin().sum(), [*weights, live.encoder.embedding])

    torch.testing.assert_close(step(("pool", None)), step(("trains_packed", False)), atol=1e-4, rtol=1e-3)


def test_a_text_loses_the_same_features_at_every_token_and_another_text_others():
    torch.manual_seed(0)
    head = Hybrid(HybridSpec(att=None, agg=(), agg_dropout=0.75), 2000, 2)
    first, second = vectors = head.pool_packed(torch.ones(12, 2000), torch.tensor([4, 8]))
    assert vectors.unique().tolist() == [0, 4] and not torch.equal(first, second)
    assert vectors.mean().item() == pytest.approx(1, abs=0.1)


def test_saving_memory_leaves_the_step_as_it_is(live):
    readout = Readout(LAYERS, HybridSpec(att=(4,), agg=(5, 3)), live.widths, 2)

    def step(recompute):
        torch.manual_seed(0)
        return pooled_vectors(live, STEP, [readout], recompute)[0]

    assert torch.equal(step(False), step(True))


@torch.no_grad()
def test_every_source_packs_the_same_states(live, tmp_path):
    cached = CachedStates(live, "an encoder", LAYERS.selection(2), COMPUTE, tmp_path)
    for shard in ([0, 1], [2, 3, 4]):
        cached.encode(live, shard)
        cached.flush()
    assert not cached.missing(range(5))
    alone = [live([document]).layers for document in STEP]
    wanted = {key: torch.cat([own[key][0] for own in alone]) for key in alone[0]}
    context = SimpleNamespace(compute=COMPUTE, cache=tmp_path)
    in_memory = MemoryStore(progress).keep(live, "an encoder", LAYERS.selection(2), context, range(5))
    for source in (live, cached, in_memory):
        torch.testing.assert_close(source.packed(STEP), wanted)
