"""Each token's share of a head's logits, carried back through a transformer and its adapter a window at a time."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from branchfit.data.batches import padded
from branchfit.nn.encoders.hub import HubEncoder
from branchfit.nn.readout import Readout, Totals
from branchfit.nn.relevance import Linearised
from branchfit.text.tokenizer import Ids

# In one pass, which keeps every layer's attention until it has gone back.
_TOKENS_A_PASS = 512
# Times the targets that go back together, each of which has its own gradients.
_TOKENS_BACK = 1024


class Relevance(NamedTuple):
    attention: Tensor
    """The head's, [tokens]."""
    contributions: Tensor
    """[tokens, targets]"""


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
    """The attention [windows, slots], and the relevance [windows, slots, targets] for the terms of the `kept` states.

    Each of `targets` [windows, targets, outputs] weighs the logits into one number to explain.
    """
    presence = torch.ones_like(ids, dtype=torch.float32).requires_grad_()
    with torch.enable_grad():
        with Linearised(presence):
            layers = encoder.read_windows(ids, real, readout.selection)
        pooling = encoder.pooling_of(readout.selection)
        with Linearised(pooling.moved(presence, real) if pooling else presence):
            attention, by_state = readout.attribute_part(layers, totals, is_last)
        logits = by_state.masked_fill(~kept[..., None], 0).sum(1)

    def backward(target: Tensor) -> Tensor:
        return torch.autograd.grad(logits, presence, target, retain_graph=True)[0]

    if targets.shape[1] == 1:
        return attention, backward(targets[:, 0])[..., None]
    together = max(1, _TOKENS_BACK // ids.numel())
    return attention, torch.vmap(backward, in_dims=1, out_dims=2, chunk_size=together)(targets)


def relevance(
    encoder: HubEncoder, readout: Readout, texts: Sequence[Ids], totals: Totals, targets: Tensor
) -> list[Relevance]:
    """For each text. `totals` and `targets` have a row for each. A token in two windows has a share of both."""
    device = targets.device
    ids, _ = padded(texts, device)
    attention = torch.zeros(ids.shape, device=device)
    contributions = torch.zeros(*ids.shape, targets.shape[1], device=device)
    windows = [window for row, text in enumerate(texts) for window in encoder.windowing.cut(row, len(text))]
    for rows, positions, real, kept in encoder.windowing.batches(windows, _TOKENS_A_PASS, device):
        owners = rows[:, 0]
        is_last = kept & (positions == totals.tokens[rows] - 1)
        owners_totals = Totals(*(total[owners] for total in totals))
        window_attention, shares = window_relevance(
            encoder, readout, ids[rows, positions], real, kept, is_last, owners_totals, targets[owners]
        )
        attention[rows[kept], positions[kept]] = window_attention[kept]
        contributions.index_put_((rows[real], positions[real]), shares[real], accumulate=True)
    by_text = []
    for row, text in enumerate(texts):
        by_ngram = readout.ngram_contributions(ids[row, : len(text)]) @ targets[row].T
        # The totals may come from states in another precision.
        weights = attention[row, : len(text)] / attention[row].sum()
        by_text.append(Relevance(weights, contributions[row, : len(text)] + by_ngram))
    return by_text
