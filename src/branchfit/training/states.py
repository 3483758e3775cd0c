"""A run's sources of states: the ranks share the work of filling the cache and of reading it."""

import shutil
from collections.abc import Sequence
from dataclasses import replace
from math import ceil
from pathlib import Path

from rich.filesize import decimal
from torch import Tensor

from branchfit.cache import make_writable_folder
from branchfit.console import progress
from branchfit.core.context import Context
from branchfit.data.corpus import Corpus, tokenise
from branchfit.distributed.ranks import Ranks
from branchfit.distributed.stop_signal import StopSignal
from branchfit.errors import BranchFitError
from branchfit.features.cached import CachedStates
from branchfit.features.pooling import read_logits
from branchfit.features.states import LiveStates, States
from branchfit.files import digest
from branchfit.nn.encoders.base import Encoder, LayerSelection
from branchfit.nn.readout import Readout
from branchfit.run.stop import Stopped
from branchfit.store.encoder import SavedEncoder
from branchfit.text.tokenizer import Document

# An encoder skips padding by itself, and works best on many rows at once.
_MOST_PADDING = 8192


def live_states(corpus: Corpus, encoder: Encoder, selection: LayerSelection, context: Context) -> LiveStates:
    budget, grad_tokens = context.settings.trainer.token_budget, context.settings.schedule.grad_tokens
    return LiveStates(corpus, encoder, [selection], context.compute, budget, _MOST_PADDING, grad_tokens)


def cached_states(
    live: LiveStates,
    fingerprint: str,
    selection: LayerSelection,
    context: Context,
    stop_signal: StopSignal,
    wanted: Sequence[int] | None = None,
    folder: Path | None = None,
) -> CachedStates:
    """Encodes what the cache lacks of the `wanted` documents, or of all. `folder` replaces the run's cache."""
    states = CachedStates(live, fingerprint, selection, context.compute, folder or context.cache)
    ranks, stop, wanted = context.ranks, None, range(len(live.tokens)) if wanted is None else wanted
    # Another run may be adding shards, so the ranks go by rank 0's list.
    missing = ranks.all_gather(states.missing(wanted))[0]
    key = "out" if folder else "cache"
    _check_room(states, states.bytes_for(missing), context, key)
    batches = [[missing[at] for at in positions] for positions in live.micro_batches(missing)]
    with progress("Encoding", int(live.lengths[missing].sum())) as advance, stop_signal.listening():
        for turn in range(ceil(len(batches) / ranks.world_size)):
            shared = batches[turn * ranks.world_size : (turn + 1) * ranks.world_size]
            for documents in shared[ranks.rank : ranks.rank + 1]:
                states.encode(live, documents)
            advance(sum(int(live.lengths[documents].sum()) for documents in shared), "tokens")
            if stop := stop_signal.agree()[0]:
                break
        states.flush()
        ranks.barrier()
    if stop:
        raise Stopped(stop)
    if states.missing(wanted):
        raise BranchFitError(f"the ranks do not all see {states.folder}: set {key}= to a folder on a shared disk")
    return states


def _check_room(states: CachedStates, needed: int, context: Context, key: str) -> None:
    """`key` is the setting that chose their folder."""
    if not needed:
        return
    make_writable_folder(states.folder, key)
    if needed > (free := shutil.disk_usage(states.folder).free):
        settings = context.settings
        fix = "schedule=head_only" if settings.schedule.adapter else "schedule.cache_states=false"
        if settings.trains_language_model or settings.self_training_rounds:
            fix = f"lower {'imitation' if settings.trains_language_model else 'self_training'}.rows"
        raise BranchFitError(
            f"cached states need {decimal(needed)}, and {states.folder.parents[1]} has {decimal(free)} free: "
            f"set {key}= to a larger disk, or {fix}, with overwrite=true"
        )


def teacher_states(
    saved: SavedEncoder,
    selection: LayerSelection,
    documents: Sequence[Document],
    context: Context,
    stop_signal: StopSignal,
    learned_in_int8: bool = False,
) -> CachedStates:
    """Through the cache, so that a stopped run or another student does not pay again."""
    with context.ranks.global_zero_first():
        corpus = tokenise(lambda: documents, digest(documents), saved.tokenizer, context.cache)
    # A student may insist on int8, which not every teacher can run in.
    encoder, compute = context.compute.in_floats.open_frozen(saved, context.cache, learned_in_int8)
    context = replace(context, compute=compute)
    live = live_states(corpus, encoder, selection, context)
    return cached_states(live, saved.fingerprint, selection, context, stop_signal)


def shared_logits(states: States, documents: Sequence[int], readouts: Sequence[Readout], ranks: Ranks) -> list[Tensor]:
    """Each readout's logits, whole, on every rank."""
    own = read_logits(states, documents, readouts, slice(ranks.rank, None, ranks.world_size))
    return [ranks.all_reduce(logits) for logits in own]
