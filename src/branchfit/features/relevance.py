"""Each token's relevance to a head's logits, carried back through a transformer and its adapter a window at a time."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from branchfit.data.batches import padded
from branchfit.nn.encoders.hub import HubEncoder
from branchfit.nn.readout import Readout, Totals
from branchfit.nn.relevance import Faded
from branchfit.text.tokenizer import Ids

# The gradient is taken part of the way to the empty text. At a presence of 1 the class has saturated, and it is noise.
PRESENCE = 0.3
# In one pass, which keeps every layer's attention until it has gone back.
_TOKENS_A_PASS = 512
# Times the targets that go back together, each of which has its own gradients.
_TOKENS_BACK = 1024


def window_relevance(
    encoder: HubEncoder,
    readout: Readout,
    ids: Tensor,
    real: Tensor,
    kept: Tensor,
    is_last: Tensor,
    totals: Totals,
    targets: Tensor,
) -> tuple[Tensor, Tensor]:
    """The relevance within each window [windows, slots, targets], and its `kept` states' mean term [windows, targets].

    Each of `targets` [windows, targets, outputs] weighs the logits into one number to explain.
    """
    slots = torch.arange(ids.shape[1], device=ids.device)
    in_text = (slots >= encoder.windowing.opening) & (slots < real.sum(1, keepdim=True) - encoder.windowing.closing)
    change = torch.zeros_like(ids, dtype=torch.float32).requires_grad_()
    with torch.enable_grad(), Faded(change + in_text * math.log(PRESENCE), is_last):
        layers = encoder.read_windows(ids, real, readout.selection)
        # Where the encoder pools by itself, the states' mean is its vector, however they are weighed.
        in_pool = change * 0 if encoder.pooling_of(readout.selection) else change
        attention = _reweighed(totals.attention * kept, in_pool)
        logits = readout.part_logits(layers, totals._replace(attention=attention), _reweighed(kept, in_pool), is_last)

    def backward(target: Tensor) -> Tensor:
        return torch.autograd.grad(logits, change, target, retain_graph=True)[0]

    levels = (targets * logits.detach()[:, None]).sum(2) / kept.sum(1, keepdim=True)
    # Batched backward passes are tested only with a CPU's kernels, and a GPU is quick without them.
    if targets.shape[1] == 1 or ids.device.type != "cpu":
        return torch.stack([backward(target) for target in targets.unbind(1)], 2), levels
    together = max(1, _TOKENS_BACK // ids.numel())
    return torch.vmap(backward, in_dims=1, out_dims=2, chunk_size=together)(targets), levels


def _reweighed(weights: Tensor, change: Tensor) -> Tensor:
    """After a small change of each token's log presence. A window's weights keep their sum."""
    weights = weights.float()
    common = (weights * change).sum(1, keepdim=True) / weights.sum(1, keepdim=True).clamp(min=1e-12)
    return weights * (1 + change - common)


def relevance(
    encoder: HubEncoder, readout: Readout, texts: Sequence[Ids], totals: Sequence[Totals], targets: Tensor
) -> list[Tensor]:
    """[tokens, targets] for each text. `targets` has a row for each. A token in two windows has a share of both."""
    device = targets.device
    ids, _ = padded(texts, device)
    attention = pad_sequence([text.attention[0] for text in totals], batch_first=True)
    tokens = torch.cat([text.tokens for text in totals])
    means = torch.cat([text.mean for text in totals])
    within = torch.zeros(*ids.shape, targets.shape[1], device=device)
    levels = torch.zeros_like(within)
    windows = [window for row, text in enumerate(texts) for window in encoder.windowing.cut(row, len(text))]
    for rows, positions, real, kept in encoder.windowing.batches(windows, _TOKENS_A_PASS, device):
        owners = rows[:, 0]
        is_last = kept & (positions == tokens[rows] - 1)
        window_totals = Totals(tokens[owners], means[owners], attention[rows, positions])
        shares, window_levels = window_relevance(
            encoder, readout, ids[rows, positions], real, kept, is_last, window_totals, targets[owners]
        )
        within.index_put_((rows[real], positions[real]), shares[real], accumulate=True)
        levels[rows[kept], positions[kept]] = window_levels[kept.nonzero()[:, 0]]
    by_text = []
    for row, text in enumerate(texts):
        # A token also adds to its window's weight, which matters as far as that window differs from the others.
        between = levels[row, : len(text)] - levels[row, : len(text)].mean(0)
        by_ngram = readout.ngram_contributions(ids[row, : len(text)]) @ targets[row].T
        by_text.append(within[row, : len(text)] + between + by_ngram)
    return by_text
