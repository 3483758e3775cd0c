"""A run keeps a frozen encoder's states on disk: the ranks share the work, and a stopped run does not repeat it."""

import shutil
from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import ceil
from pathlib import Path

from rich.filesize import decimal

from branchfit.cache import make_writable_folder
from branchfit.console import progress
from branchfit.core.context import Context
from branchfit.core.reader import Reader
from branchfit.data.corpus import tokenise
from branchfit.distributed.stop_signal import StopSignal
from branchfit.errors import BranchFitError
from branchfit.features.cached import CachedStates
from branchfit.features.states import LiveStates, States
from branchfit.files import digest
from branchfit.nn.encoders.base import LayerSelection
from branchfit.run.stop import Stopped
from branchfit.store.encoder import SavedEncoder
from branchfit.text.tokenizer import Document


@dataclass(frozen=True)
class DiskStore:
    stop_signal: StopSignal
    scratch: Path | None = None
    """For the states under an adapter, which no other run can use. All others go to the cache."""

    def keep(
        self, live: LiveStates, fingerprint: str, selection: LayerSelection, context: Context, wanted: Sequence[int]
    ) -> States:
        """Encodes what is not on disk yet."""
        scratch = self.scratch if selection.adapter else None
        states = CachedStates(live, fingerprint, selection, context.compute, scratch or context.cache)
        ranks = context.ranks
        # Another run may be adding shards, so the ranks go by rank 0's list.
        missing = ranks.all_gather(states.missing(wanted))[0]
        key = "out" if scratch else "cache"
        _check_room(states, states.bytes_for(missing), context, key)
        batches = [[missing[at] for at in positions] for positions in live.micro_batches(missing)]
        stop = None
        with progress("Encoding", int(live.lengths[missing].sum())) as advance, self.stop_signal.listening():
            for turn in range(ceil(len(batches) / ranks.world_size)):
                shared = batches[turn * ranks.world_size : (turn + 1) * ranks.world_size]
                for documents in shared[ranks.rank : ranks.rank + 1]:
                    states.encode(live, documents)
                advance(sum(int(live.lengths[documents].sum()) for documents in shared), "tokens")
                stop = self.stop_signal.agree()[0]
                if stop:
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
) -> States:
    """Through the cache, so that a stopped run or another student does not pay again."""
    with context.ranks.global_zero_first():
        corpus = tokenise(lambda: documents, digest(documents), saved.tokenizer, context.cache)
    reader = Reader.frozen(saved, corpus, replace(context, compute=context.compute.in_floats), heads_suit_int8=False)
    return reader.stored(selection, DiskStore(stop_signal))
