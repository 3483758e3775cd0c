"""From states to what heads make of them. Training, predicting and serving all go through here."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from branchfit.data.batches import in_input_order
from branchfit.features.states import States
from branchfit.nn.encoders.base import LayerSelection
from branchfit.nn.heads.base import mean_state
from branchfit.nn.readout import Readout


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


def pooled_vectors(
    states: States, documents: Sequence[int], readouts: Sequence[Readout], recompute: bool = False
) -> Tensor:
    """For a training step: [documents, readouts, width], with each head's extra loss as one more column.

    Accumulating smaller batches would change batch norm, so `recompute` saves memory by running each micro-batch again.
    """

    def pool(micro_batch: list[int]) -> Tensor:
        batch, vectors = states(micro_batch), []
        for readout in readouts:
            pooled = batch.pool(readout)
            extra = pooled.vector.new_zeros(len(micro_batch)) if pooled.penalty is None else pooled.penalty
            vectors.append(torch.cat([pooled.vector, extra[:, None]], 1))
        return torch.stack(vectors, 1)

    grouped = states.micro_batches(documents)
    chosen = ([documents[at] for at in positions] for positions in grouped)
    return in_input_order(
        [checkpoint(pool, own, use_reentrant=False) if recompute else pool(own) for own in chosen], grouped
    )


@torch.no_grad()
def mean_states(states: States, documents: Sequence[int], selection: LayerSelection) -> Tensor:
    """[documents, width], on the CPU, with the layers side by side."""
    means = torch.zeros(len(documents), sum(states.widths[layer] for layer in selection.layers))
    for positions, batch in states.batches(documents):
        means[positions] = mean_state(torch.cat(batch.select(selection), -1).float(), batch.mask).cpu()
    return means
