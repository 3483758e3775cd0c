"""The gist loss: from the mean of a window's states, guess which pieces the rest of the document holds.

The next token depends mostly on grammar, so a briefly trained language model learns little of topic
and tone. This loss asks for them directly, and from the mean state, which is what a head pools.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from branchfit.nn.decoder_loss import IGNORED

# Too narrow to copy names from the window, so that it has to carry what many documents share.
_WIDTH = 48
# Dividing by a constant, not by the count, keeps a step equal on any number of ranks.
_TYPICAL_PIECES = 100


class Sequel(NamedTuple):
    """How the document that a window ends in goes on."""

    own: Tensor
    """[streams, window]: true for that document's tokens."""
    later: Tensor
    """[directions, streams, tokens], `IGNORED` past the document's end."""


class GistLoss(nn.Module):
    def __init__(self, width: int, log_frequencies: Tensor) -> None:
        super().__init__()
        self.of_states = nn.Linear(width, _WIDTH)
        self.of_pieces = nn.Linear(width, _WIDTH, bias=False)
        self.bias = nn.Parameter(log_frequencies.clone())

    def forward(self, states: Tensor, embedding: Tensor, sequel: Sequel) -> Tensor:
        """States are [directions × streams, window, width]."""
        own, later = sequel.own.repeat(len(sequel.later), 1)[..., None], sequel.later.flatten(0, 1)
        pooled = functional.layer_norm((states * own).sum(1) / own.sum(1), states.shape[-1:])
        logits = functional.linear(self.of_states(pooled), self.of_pieces(embedding), self.bias).float()
        # A piece counts once, however often it comes, or the commonest words would drown the rest.
        held = torch.zeros_like(logits).scatter_add_(1, later.clamp(min=0), (later != IGNORED).float()).clamp_(max=1)
        return -(held * logits.log_softmax(-1)).sum(-1).mean() / _TYPICAL_PIECES
