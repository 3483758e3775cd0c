"""An encoder, ready to give the token states of a fit's documents."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

from torch import Tensor

from branchfit.core.context import Context
from branchfit.core.store import StateStore
from branchfit.distributed.ranks import Ranks
from branchfit.features.pooling import read_logits
from branchfit.features.states import LiveStates, States, Tokens
from branchfit.nn.encoders.base import Encoder, LayerSelection
from branchfit.nn.randomness import global_generators_kept
from branchfit.nn.readout import Readout
from branchfit.store.encoder import SavedEncoder

# An encoder skips padding by itself, and works best on many rows at once.
_MOST_PADDING = 8192


@dataclass(frozen=True)
class Reader:
    encoder: Encoder
    tokens: Tokens
    context: Context
    """With the precision that the encoder runs in."""
    saved: SavedEncoder | None = None
    """Its files, if it is frozen."""

    @classmethod
    def frozen(cls, saved: SavedEncoder, tokens: Tokens, context: Context, heads_suit_int8: bool) -> Self:
        """It reads as `predict` will."""
        with global_generators_kept():
            encoder, compute = context.compute.open_frozen(saved, context.cache, heads_suit_int8)
        return cls(encoder, tokens, replace(context, compute=compute), saved)

    def live(self, selection: LayerSelection) -> LiveStates:
        """The encoder runs at every call."""
        settings = self.context.settings
        return LiveStates(
            self.tokens,
            self.encoder,
            [selection],
            self.context.compute,
            settings.trainer.token_budget,
            _MOST_PADDING,
            settings.schedule.grad_tokens,
        )

    def stored(self, selection: LayerSelection, store: StateStore, wanted: Sequence[int] | None = None) -> States:
        """The encoder runs once, on the `wanted` documents or on all."""
        assert self.saved is not None
        wanted = range(len(self.tokens)) if wanted is None else wanted
        return store.keep(self.live(selection), self.saved.fingerprint, selection, self.context, wanted)


def shared_logits(states: States, documents: Sequence[int], readouts: Sequence[Readout], ranks: Ranks) -> list[Tensor]:
    """Each readout's logits, whole, on every rank."""
    shards = read_logits(states, documents, readouts, slice(ranks.rank, None, ranks.world_size))
    return [ranks.all_reduce(logits) for logits in shards]
