"""Cross-entropy with the softmax's sum estimated from a sample of the vocabulary (Jean et al., 2015).

Token w is drawn with chance π(w), and Σ exp(logit) ≈ exp(target's logit) + Σ drawn exp(logit) ÷ π.
"""

import torch
from torch import Tensor
from torch.nn import functional


def draw_chances(log_frequencies: Tensor, tokens: int) -> Tensor:
    """Each token's π, such that about `tokens` are drawn. The commonest always are."""
    # The root gives rare tokens more draws than their share, as word2vec's power does.
    shares = (log_frequencies / 2).softmax(0)
    chances = shares * tokens
    for _ in range(20):
        chances = (chances * tokens / chances.sum()).clamp(max=1)
    return chances


def sampled_loss(states: Tensor, weight: Tensor, bias: Tensor, targets: Tensor, chances: Tensor) -> Tensor:
    """The summed loss of states [tokens, width]."""
    losses = []
    # A new sample for each chunk steadies the estimate, and keeps the logits in the processor's cache.
    rows = 8192 if states.is_cuda else 1120
    own = (states * weight.index_select(0, targets)).sum(-1) + bias.index_select(0, targets)
    for part, wanted, own_logit in zip(states.split(rows), targets.split(rows), own.split(rows), strict=True):
        drawn = (torch.rand_like(chances) < chances).nonzero()[:, 0]
        shifted_bias = bias.index_select(0, drawn) - chances[drawn].log()
        others = functional.linear(part, weight.index_select(0, drawn), shifted_bias).float()
        others.masked_fill_(drawn == wanted[:, None], -1e4)
        losses.append(functional.softplus(others.logsumexp(-1) - own_logit).sum())
    return torch.stack(losses).sum()
