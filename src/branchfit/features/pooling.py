"""From states to what heads make of them. Training, predicting and serving all go through here."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from branchfit.data.batches import in_input_order
from branchfit.features.states import StateBatch, States
from branchfit.nn.autocast import no_autocast
from branchfit.nn.heads.base import mean_state
from branchfit.nn.readout import Outputs, Readout

# Up to this mean length a packed step takes about half the time. Longer texts waste little on padding.
_PACKED_LENGTH = 80


@torch.no_grad()
def read_outputs(
    states: States, documents: Sequence[int], readouts: Sequence[Readout], part: slice = slice(None), means: bool = True
) -> list[Outputs]:
    """Each readout's, on the CPU, from one reading of the states. A thousand heads would have no room for `means`.

    Rows outside `part` of the micro-batches stay zero, so ranks that share them out can sum their results.
    """
    rows = len(documents)
    by_readout = [
        Outputs(torch.zeros(rows, readout.outputs), torch.zeros(rows, readout.join.width if means else 0))
        for readout in readouts
    ]
    for positions, batch in states.batches(documents, part):
        for readout, outputs in zip(readouts, by_readout, strict=True):
            outputs.logits[positions] = readout.classify(batch.pool(readout).vector).cpu()
            if means:
                outputs.means[positions] = _mean(batch, readout).cpu()
    return by_readout


def read_logits(
    states: States, documents: Sequence[int], readouts: Sequence[Readout], part: slice = slice(None)
) -> list[Tensor]:
    return [outputs.logits for outputs in read_outputs(states, documents, readouts, part, means=False)]


def pooled_vectors(
    states: States, documents: Sequence[int], readouts: Sequence[Readout], recompute: bool = False
) -> list[Tensor]:
    """For a training step: each readout's [documents, width], with the head's extra loss as one more column.

    Accumulating smaller batches would change batch norm, so `recompute` saves memory by running each micro-batch again.
    A packed step is within one micro-batch's budget, so it has nothing to save.
    """
    if all(readout.head.trains_packed for readout in readouts) and _suit_packing(states, documents):
        layers, lengths = states.packed(documents), torch.tensor(states.lengths[documents], device=states.device)
        vectors = (own.pool_packed([layers[key] for key in own.selection.keys], lengths) for own in readouts)
        return [functional.pad(own, (0, 1)) for own in vectors]

    def pool(micro_batch: list[int], *_: Tensor) -> list[Tensor]:
        batch, vectors = states(micro_batch), []
        for readout in readouts:
            pooled = batch.pool(readout)
            extra = pooled.vector.new_zeros(len(micro_batch)) if pooled.penalty is None else pooled.penalty
            vectors.append(torch.cat([pooled.vector, extra[:, None]], 1))
        return vectors

    grouped = states.micro_batches(documents)
    chosen = ([documents[at] for at in positions] for positions in grouped)
    # Torch restores a GPU's generator only if an argument lives there. Other dropout masks would give wrong gradients.
    anchor = torch.empty(0, device=states.device)
    results = [checkpoint(pool, own, anchor, use_reentrant=False) if recompute else pool(own) for own in chosen]
    return [in_input_order(own, grouped) for own in zip(*results, strict=True)]


def _suit_packing(states: States, documents: Sequence[int]) -> bool:
    lengths = states.lengths[documents]
    return bool(lengths.mean() <= _PACKED_LENGTH and lengths.max() * len(lengths) <= states.token_budget)


def mean_vectors(states: States, documents: Sequence[int], readout: Readout | None = None) -> Tensor:
    """[documents, width], in fp32: of the states that the readout reads, or else of all the source's side by side."""
    means = [_mean(batch, readout) for _, batch in states.batches(documents)]
    return in_input_order(means, states.micro_batches(documents))


@torch.no_grad()
def joined_means(states: States, documents: Sequence[int], readout: Readout) -> Tensor:
    """Of the states that a readout's linear terms read, on the CPU."""
    return mean_vectors(states, documents, readout).cpu()


def _mean(batch: StateBatch, readout: Readout | None) -> Tensor:
    with no_autocast(batch.mask.device):
        joined = readout.join(batch.select(readout.selection)) if readout else torch.cat([*batch.layers.values()], -1)
        return mean_state(joined.float(), batch.mask)
