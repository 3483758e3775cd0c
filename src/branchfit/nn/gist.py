"""The gist loss: from the mean of a window's states, guess the topics of the rest of its document.

The next token depends mostly on grammar, so a briefly trained language model learns little of subject
and tone. This loss asks for them directly, and from the mean state, which is what a head pools. A
second term asks each embedding to hold its own piece's topics, which gradients alone are slow to find.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from branchfit.nn.decoder_loss import IGNORED

# Dividing by a constant, not by the count, keeps a step equal on any number of ranks.
_TYPICAL_PIECES = 100
# A mean of states varies little, and the weights that read it would take long to grow.
_GAIN = 4


class Sequel(NamedTuple):
    """How the document that a window ends in goes on."""

    own: Tensor
    """[streams, window]: true for that document's tokens."""
    later: Tensor
    """[directions, streams, tokens], `IGNORED` past the document's end."""


class GistLoss(nn.Module):
    topics: Tensor

    def __init__(self, width: int, topics: Tensor) -> None:
        """`topics` is [vocabulary, topics]. A text's topics are the mean over its distinct pieces."""
        super().__init__()
        self.register_buffer("topics", topics)
        self.of_states = nn.Linear(width, topics.shape[1])
        self.of_pieces = nn.Linear(width, topics.shape[1])

    def forward(self, states: Tensor, embedding: Tensor, sequel: Sequel) -> Tensor:
        """States are [directions × streams, window, width]."""
        own, later = sequel.own.repeat(len(sequel.later), 1)[..., None], sequel.later.flatten(0, 1)
        with torch.autocast(states.device.type, enabled=False):
            held = states.new_zeros(len(later), len(self.topics))
            held.scatter_add_(1, later.clamp(min=0), (later != IGNORED).float()).clamp_(max=1)
            count = held.sum(1, keepdim=True)
            pooled = _GAIN * (states * own).sum(1) / own.sum(1)
            errors = self.of_states(pooled) - held @ self.topics / count.clamp(min=1)
            unit_topics = self.topics / self.topics.std(0).clamp(min=1e-6)
            of_pieces: Tensor = (self.of_pieces(embedding) - unit_topics).square().mean()
            # The mean of few pieces is noisy, so it weighs little.
            of_states: Tensor = (count / _TYPICAL_PIECES * errors.square()).mean()
            return of_pieces + of_states
