"""Where a classifier's token states come from: the encoder itself, or the cache of a frozen one."""

import shutil
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from math import ceil

import torch
from torch import Tensor, nn

from branchfit.console import progress
from branchfit.data.batches import padded, pieces
from branchfit.data.corpus import Corpus, tokenise
from branchfit.data.state_cache import StateCache, document_key
from branchfit.errors import BranchFitError
from branchfit.files import digest
from branchfit.hardware import Compute
from branchfit.nn.encoders.base import Encoder, Reading
from branchfit.store.encoder import SavedEncoder
from branchfit.text.tokenizer import Document
from branchfit.training.module import Context
from branchfit.training.stopping import Stopped, StopWatch

_SHARD_BYTES = 1 << 26


class States(nn.Module, ABC):
    most_padding: int
    """How many padded tokens cost as much as one more piece."""
    rate_scale = 1.0

    def __init__(self, context: Context, corpus: Corpus) -> None:
        super().__init__()
        self._context, self.corpus = context, corpus

    def pieces(self, documents: Sequence[int]) -> list[list[int]]:
        """Positions in `documents`, grouped into what is fetched together."""
        lengths = self.corpus.lengths[list(documents)].tolist()
        return pieces(lengths, self._context.settings.trainer.token_budget, self.most_padding)

    @abstractmethod
    def forward(self, documents: Sequence[int]) -> tuple[list[Tensor], Tensor]:
        """The layers read, and the mask."""

    def layer_groups(self) -> list[list[nn.Parameter]]:
        return []


class LiveStates(States):
    # An encoder skips padding by itself, and works best on many rows at once.
    most_padding = 8192

    def __init__(self, context: Context, corpus: Corpus, encoder: Encoder, reading: Reading) -> None:
        super().__init__(context, corpus)
        self.encoder, self._reading, self.rate_scale = encoder, reading, encoder.rate_scale

    def forward(self, documents: Sequence[int]) -> tuple[list[Tensor], Tensor]:
        ids, mask = padded([self.corpus[index] for index in documents], self._context.compute.device)
        layers = self.encoder(ids, mask, self._reading, self._context.settings.schedule.grad_tokens)
        return [layer.to(self._context.compute.dtype) for layer in layers], mask

    def layer_groups(self) -> list[list[nn.Parameter]]:
        return self.encoder.groups_run(self._reading)


class CachedStates(States):
    most_padding = 400

    def __init__(self, context: Context, corpus: Corpus, fingerprint: str, widths: list[int], reading: Reading) -> None:
        super().__init__(context, corpus)
        self._widths = [widths[layer] for layer in reading.layers]
        self._folder = context.cache / "states" / digest(fingerprint, reading, context.compute.precision)[:32]
        self._cache = StateCache(self._folder, sum(self._widths), context.compute.dtype)
        self._keys = [document_key(corpus[index]) for index in range(len(corpus))]

    def forward(self, documents: Sequence[int]) -> tuple[list[Tensor], Tensor]:
        states, mask = self._cache.read([self._keys[index] for index in documents])
        device = self._context.compute.device
        return list(states.to(device).split(self._widths, -1)), mask.to(device)

    def fill(self, live: LiveStates, watch: StopWatch) -> None:
        """Encode what the cache lacks, each text once, with the work shared among the ranks."""
        ranks = self._context.ranks
        # Another run may be adding shards, so the ranks go by rank 0's list.
        missing = ranks.collect(list({key: i for i, key in enumerate(self._keys) if key not in self._cache}.values()))[
            0
        ]
        self._check_room(int(self.corpus.lengths[missing].sum()) * self._cache.token_bytes)
        batches = [[missing[position] for position in piece] for piece in live.pieces(missing)]
        live.to(self._context.compute.device).eval()
        shard: dict[bytes, Tensor] = {}
        stop = None
        with progress("Encoding", int(self.corpus.lengths[missing].sum())) as advance, watch.listening():
            for turn in range(ceil(len(batches) / ranks.size)):
                shared = batches[turn * ranks.size : (turn + 1) * ranks.size]
                for documents in shared[ranks.rank : ranks.rank + 1]:
                    shard |= self._encode(live, documents)
                advance(sum(int(self.corpus.lengths[documents].sum()) for documents in shared), "tokens")
                if sum(states.nbytes for states in shard.values()) >= _SHARD_BYTES:
                    self._cache.add(shard)
                    shard = {}
                if stop := watch.agree()[0]:
                    break
            if shard:
                self._cache.add(shard)
            ranks.wait()
        if stop:
            raise Stopped(stop)
        self._cache.refresh()
        if not all(key in self._cache for key in self._keys):
            raise BranchFitError(f"the ranks do not all see {self._folder}: set cache= to a folder on a shared disk")

    @torch.no_grad()
    def _encode(self, live: LiveStates, documents: list[int]) -> dict[bytes, Tensor]:
        with self._context.compute.autocast():
            layers, _ = live(documents)
        states = torch.cat(layers, -1).cpu()
        return {self._keys[i]: row[: self.corpus.lengths[i]] for i, row in zip(documents, states, strict=True)}

    def _check_room(self, needed: int) -> None:
        self._folder.mkdir(parents=True, exist_ok=True)
        if needed > (free := shutil.disk_usage(self._folder).free):
            settings, mend = self._context.settings, "schedule.cache_states=false"
            if settings.trains_language_model or settings.self_training_rounds:
                mend = f"lower {'imitation' if settings.trains_language_model else 'self_training'}.rows"
            raise BranchFitError(
                f"cached states need {needed / 1e9:.1f} GB, and {self._context.cache} has {free / 1e9:.1f} GB free: "
                f"set cache= to a larger disk, or {mend}, with overwrite=true"
            )


def frozen_states(
    saved: SavedEncoder, reading: Reading, documents: Sequence[Document], context: Context, watch: StopWatch
) -> CachedStates:
    """A teacher's, through the cache, so that a stopped run or another student does not pay again."""
    with context.ranks.leader_first():
        corpus = tokenise(lambda: documents, digest(documents), saved.tokenizer, context.cache)
    encoder, own = saved.load(), context.compute
    # A student may insist on int8, which a transformer cannot run in.
    compute = Compute.choose(str(own.device)) if own.precision == "int8" else own
    context = replace(context, compute=compute.prepare_frozen(encoder, saved.manifest.vocab_size))
    states = CachedStates(context, corpus, saved.fingerprint, encoder.widths, reading)
    states.fill(LiveStates(context, corpus, encoder, reading), watch)
    return states
