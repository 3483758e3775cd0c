import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from branchfit.data.batches import RowSampler, in_input_order, length_mask
from branchfit.data.corpus import Corpus
from branchfit.distributed.ranks import Ranks
from branchfit.features.state_cache import StateCache
from branchfit.nn.losses.decoder import IGNORED
from branchfit.runtime.batches import micro_batches, packed_batches
from branchfit.training.language.streams import Streams

some_lengths = st.lists(st.integers(1, 60), min_size=1, max_size=30)


def numbered_corpus(lengths):
    lengths = np.array(lengths)
    keys = np.arange(len(lengths), dtype=np.uint64)
    return Corpus(np.arange(lengths.sum(), dtype=np.int32), lengths.cumsum() - lengths, lengths, keys)


@given(some_lengths, st.integers(1, 200))
def test_packed_batches_keep_the_order_and_fill_the_budget(lengths, budget):
    batches = packed_batches(lengths, budget)
    assert [at for batch in batches for at in batch] == list(range(len(lengths)))
    totals = [sum(lengths[at] for at in batch) for batch in batches]
    assert all(total <= budget or len(batch) == 1 for total, batch in zip(totals, batches, strict=True))
    assert all(total + lengths[following[0]] > budget for total, following in zip(totals, batches[1:], strict=False))


@given(some_lengths, st.integers(1, 200))
def test_micro_batches_hold_each_text_once_within_the_budget(lengths, budget):
    grouped = micro_batches(lengths, budget)
    assert all(
        len(micro_batch) == 1 or len(micro_batch) * max(lengths[at] for at in micro_batch) <= budget
        for micro_batch in grouped
    )
    assert in_input_order([torch.tensor(micro_batch) for micro_batch in grouped], grouped).tolist() == list(
        range(len(lengths))
    )


@given(st.integers(2, 50), st.integers(2, 30), st.integers(1, 4))
def test_an_epoch_has_every_row_and_full_steps_on_any_ranks(rows, batch_size, ranks):
    sampler = RowSampler(rows, batch_size, seed=0)
    steps = [sampler.rows(step) for step in range(sampler.steps_per_epoch)]
    shares = [Ranks(rank, ranks).shard(batch_size) for rank in range(ranks)]
    assert all([step[at] for share in shares for at in share] == step for step in steps)
    assert sorted([row for step in steps for row in step][:rows]) == list(range(rows))


def test_a_sampler_resumes_mid_epoch_and_shuffles_each_epoch():
    unbroken = RowSampler(50, 10, seed=3)
    steps = [unbroken.rows(step) for step in range(10)]
    assert RowSampler(50, 10, seed=3).rows(7) == steps[7] != steps[2]


@given(some_lengths, st.integers(1, 5), st.integers(1, 9))
def test_scoring_streams_predict_each_token_once(lengths, count, window):
    streams = Streams(numbered_corpus(lengths), count, window, ("forward",), seed=0)
    targets = torch.cat([targets.flatten() for _, targets in streams.each_token_once(range(count), 10**6)])
    assert sorted(targets[targets != IGNORED].tolist()) == list(range(sum(lengths)))


def test_streams_are_contiguous_across_windows_and_shared_by_rank():
    streams = Streams(numbered_corpus([100]), 2, 5, ("forward",), seed=0)
    inputs, targets = streams.batch(1, range(2))
    assert inputs.tolist() == [[[5, 6, 7, 8, 9], [55, 56, 57, 58, 59]]]
    assert torch.equal(targets, inputs + 1)
    assert torch.equal(streams.batch(1, range(1, 2))[0], inputs[:, 1:])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_cached_states_come_back_exactly_and_a_cut_shard_is_passed_over(tmp_path, dtype):
    states = {b"\0" * 16: torch.randn(3, 4).to(dtype), b"b" * 16: torch.randn(5, 4).to(dtype)}
    StateCache(tmp_path, 4, dtype).add(states)
    mask = length_mask([len(own) for own in states.values()])
    reader = StateCache(tmp_path, 4, dtype)
    assert not reader.lacking(states)
    padded = reader.read(list(states))
    assert torch.equal(padded[mask], torch.cat(list(states.values())))
    assert not padded[~mask].any()
    (shard,) = tmp_path.iterdir()
    shard.write_bytes(shard.read_bytes()[:-20])
    assert StateCache(tmp_path, 4, dtype).lacking(states) == set(states)
