"""From states to what heads make of them. Training, predicting and serving all go through here."""

from collections.abc import Callable, Sequence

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
def read_logits(
    states: States, documents: Sequence[int], readouts: Sequence[Readout], part: slice = slice(None)
) -> list[Tensor]:
    """Each readout's logits [documents, outputs], on the CPU, from one reading of the states.

    Rows outside `part` of the micro-batches stay zero, so ranks that share them out can sum their results.
    """
    logits = [torch.zeros(len(documents), readout.outputs) for readout in readouts]
    for positions, batch in states.batches(documents, part):
        for readout, own in zip(readouts, logits, strict=True):
            own[positions] = readout.classify(batch.pool(readout).vector).cpu()
    return logits


@torch.no_grad()
def read_outputs(states: States, documents: Sequence[int], readouts: Sequence[Readout]) -> list[Outputs]:
    """As `read_logits`, with the mean states."""
    found = [
        Outputs(torch.zeros(len(documents), readout.outputs), torch.zeros(len(documents), readout.join.width))
        for readout in readouts
    ]
    for positions, batch in states.batches(documents):
        for readout, own in zip(readouts, found, strict=True):
            own.logits[positions] = readout.classify(batch.pool(readout).vector).cpu()
            with no_autocast(states.device):
                own.means[positions] = mean_state(readout.join(batch.select(readout.selection)), batch.mask).cpu()
    return found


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


def mean_vectors(states: States, documents: Sequence[int], join: Callable[[StateBatch], Tensor]) -> Tensor:
    """[documents, width]: the mean over each document's tokens of what `join` makes of its layers, in fp32."""
    means, grouped = [], []
    for positions, batch in states.batches(documents):
        with no_autocast(states.device):
            means.append(mean_state(join(batch).float(), batch.mask))
        grouped.append(positions)
    return in_input_order(means, grouped)


def side_by_side(batch: StateBatch) -> Tensor:
    """For a source with one selection."""
    return torch.cat(list(batch.layers.values()), -1)


@torch.no_grad()
def joined_means(states: States, documents: Sequence[int], readout: Readout) -> Tensor:
    """Of the states that a readout's linear terms read, on the CPU."""
    return mean_vectors(states, documents, lambda batch: readout.join(batch.select(readout.selection))).cpu()
