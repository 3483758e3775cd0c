"""A language model's batches: the corpus as parallel, contiguous streams, read a window at a time.

A window depends only on the seed, the step and the stream, so a run resumes at any step and on any
number of ranks with no sampler state to save.
"""

from collections.abc import Iterator
from math import ceil

import numpy as np
import torch
from torch import Tensor

from branchfit.data.corpus import Corpus, Indices
from branchfit.nn.directions import backward_positions
from branchfit.nn.losses.decoder import IGNORED
from branchfit.nn.losses.topic import Continuation

_CONTINUATION_TOKENS = 400


class Streams:
    def __init__(self, corpus: Corpus, count: int, window: int, directions: tuple[str, ...], seed: int) -> None:
        self.count, self.window = count, window
        self._corpus, self._directions, self._seed = corpus, directions, seed
        self.tokens = int(corpus.lengths.sum())
        self._stream_length = ceil(self.tokens / count)
        self.steps_per_epoch = ceil(self._stream_length / window)
        self._epoch = -1

    def batch(self, step: int, streams: range) -> tuple[Tensor, Tensor]:
        """Inputs and targets, each [directions, streams, window]. The corpus wraps round at its end."""
        ids = self._ids(self.places(step, streams))
        return ids[..., :-1], ids[..., 1:]

    def places(self, step: int, streams: range) -> Indices:
        """Where the inputs and the last target stand in the corpus's `tokens`: [directions, streams, window + 1]."""
        epoch, index = divmod(step, self.steps_per_epoch)
        self._shuffle(epoch)
        return self._places(self._positions(index, streams) % self.tokens)

    def continuation(self, step: int, streams: range) -> Continuation:
        epoch, index = divmod(step, self.steps_per_epoch)
        self._shuffle(epoch)
        reached = self._positions(index, streams)[:, :1] + np.arange(self.window + _CONTINUATION_TOKENS)
        laps, positions = np.divmod(reached, self.tokens)
        turns = np.searchsorted(self._ends, positions, side="right") + laps * len(self._ends)
        own = torch.from_numpy(turns == turns[:, self.window - 1, None])
        later = self._ids(self._places(positions[:, self.window :]))
        return Continuation(own[:, : self.window], later.masked_fill(~own[:, self.window :], IGNORED))

    def progress(self, step: int, streams: range) -> tuple[Tensor, Tensor]:
        """At each input, how many tokens of its document have been read, and how many it has: [streams, window]."""
        epoch, index = divmod(step, self.steps_per_epoch)
        self._shuffle(epoch)
        _, offsets, lengths = self._within_documents(self._positions(index, streams)[:, :-1] % self.tokens)
        return torch.from_numpy(offsets + 1), torch.from_numpy(lengths).long()

    def scored_windows(self, most_tokens: int) -> int:
        return min(self.steps_per_epoch, ceil(most_tokens / (self.count * self.window)))

    def each_token_once(self, streams: range, most_tokens: int) -> Iterator[tuple[Tensor, Tensor]]:
        """Batches for scoring, in which the targets that would repeat are `IGNORED`."""
        for index in range(self.scored_windows(most_tokens)):
            inputs, targets = self.batch(index, streams)
            ends = np.minimum((np.array(streams, np.int64) + 1) * self._stream_length, self.tokens)
            repeated = self._positions(index, streams)[:, :-1] >= ends[:, None]
            yield inputs, targets.masked_fill(torch.from_numpy(repeated), IGNORED)

    def _positions(self, index: int, streams: range) -> Indices:
        firsts = np.array(streams, np.int64) * self._stream_length + index * self.window
        return firsts[:, None] + np.arange(self.window + 1)

    def _shuffle(self, epoch: int) -> None:
        if epoch != self._epoch:
            self._epoch = epoch
            self._order = np.random.default_rng([self._seed, epoch]).permutation(len(self._corpus))
            self._ends = self._corpus.lengths[self._order].cumsum()

    def _within_documents(self, positions: Indices) -> tuple[Indices, Indices, Indices]:
        """Each position's document, its offset there, and that document's length."""
        turns = np.searchsorted(self._ends, positions, side="right")
        documents = self._order[turns]
        lengths = self._corpus.lengths[documents]
        return documents, positions - (self._ends[turns] - lengths), lengths

    def _places(self, positions: Indices) -> Indices:
        documents, forward, lengths = self._within_documents(positions)
        offsets = {"forward": forward, "backward": backward_positions(forward, lengths)}
        return np.stack([self._corpus.starts[documents] + offsets[direction] for direction in self._directions])

    def _ids(self, places: Indices) -> Tensor:
        return torch.from_numpy(self._corpus.tokens[places]).long()
