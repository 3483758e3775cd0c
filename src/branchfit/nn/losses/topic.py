"""The topic loss: from the mean of a window's states, guess the topics of the rest of its document.

The next token depends mostly on grammar, so a briefly trained language model learns little of subject
and tone. This loss asks for them directly, and from the mean state, which is what a head pools. A
second term asks each embedding to hold its own token's topics, which gradients alone are slow to find.
"""

from typing import NamedTuple

from torch import Tensor, nn

from branchfit.nn.autocast import no_autocast
from branchfit.nn.losses.decoder import IGNORED

# Dividing by a constant, not by the count, keeps a step equal on any number of ranks.
_TYPICAL_TOKENS = 100
# A mean of states varies little, and the weights that read it would take long to grow.
_GAIN = 4


class Continuation(NamedTuple):
    """How the document that a window ends in goes on."""

    own: Tensor
    """[streams, window]: true for that document's tokens."""
    later: Tensor
    """[directions, streams, tokens], `IGNORED` past the document's end."""


class TopicLoss(nn.Module):
    topics: Tensor

    def __init__(self, width: int, topics: Tensor) -> None:
        """`topics` is [vocabulary, topics]. A text's topics are the mean over its distinct tokens."""
        super().__init__()
        self.register_buffer("topics", topics)
        # These names are keys in checkpoints.
        self.of_states = nn.Linear(width, topics.shape[1])
        self.of_pieces = nn.Linear(width, topics.shape[1])

    def forward(self, states: Tensor, embedding: Tensor, continuation: Continuation) -> Tensor:
        """States are [directions × streams, window, width]."""
        own, later = continuation.own.repeat(len(continuation.later), 1)[..., None], continuation.later.flatten(0, 1)
        with no_autocast(states.device):
            held = states.new_zeros(len(later), len(self.topics))
            held.scatter_add_(1, later.clamp(min=0), (later != IGNORED).float()).clamp_(max=1)
            count = held.sum(1, keepdim=True)
            pooled = _GAIN * (states * own).sum(1) / own.sum(1)
            errors = self.of_states(pooled) - held @ self.topics / count.clamp(min=1)
            unit_topics = self.topics / self.topics.std(0).clamp(min=1e-6)
            token_loss: Tensor = (self.of_pieces(embedding) - unit_topics).square().mean()
            # The mean of few tokens is noisy, so it weighs little.
            state_loss: Tensor = (count / _TYPICAL_TOKENS * errors.square()).mean()
            return token_loss + state_loss
