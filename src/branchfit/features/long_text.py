"""The outputs for one long document, in memory that does not grow with it.

A softmax-weighted mean can be taken part by part: two parts' means are mixed by their shares of Σ exp(score), as in
Milakov and Gimelshein (2018).
"""

from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor

from branchfit.features.compute import Compute
from branchfit.nn.autocast import no_autocast
from branchfit.nn.encoders.base import Encoder, LayerSelection
from branchfit.nn.readout import Outputs, Readout
from branchfit.nn.terms import ORDERS
from branchfit.text.tokenizer import Ids


@torch.no_grad()
def long_text_outputs(encoder: Encoder, compute: Compute, ids: Ids, readouts: Sequence[Readout]) -> list[Outputs]:
    """Each readout's, as one row on the CPU. Those that read the same layers share a pass."""
    tokens = torch.from_numpy(ids).to(compute.device)
    pools = [_RunningPool(readout, tokens) for readout in readouts]
    sharing: dict[LayerSelection, list[_RunningPool]] = defaultdict(list)
    for readout, pool in zip(readouts, pools, strict=True):
        sharing[readout.selection].append(pool)
    for selection, own in sharing.items():
        with compute.autocast():
            for layers in encoder.parts(tokens.long(), selection):
                with no_autocast(compute.device):
                    for pool in own:
                        pool.add([layer.to(compute.dtype) for layer in layers])
    return [pool.outputs() for pool in pools]


class _RunningPool:
    """In fp64, since it sums over thousands of parts, and on the CPU, since Apple's GPUs have no fp64."""

    def __init__(self, readout: Readout, ids: Tensor) -> None:
        self._readout, self._ids, self._read = readout, ids, 0
        self._vector = self._state_sum = self._counts = torch.zeros((), dtype=torch.float64)
        self._log_mass = torch.tensor(-torch.inf)

    def add(self, layers: list[Tensor]) -> None:
        readout, joined = self._readout, self._readout.join(layers)
        start, self._read = self._read, self._read + joined.shape[1]
        pooled = readout.head.pool(readout.standardised(joined), joined.new_ones(joined.shape[:2], dtype=torch.bool))
        scores = torch.zeros_like(joined[..., :1]) if pooled.scores is None else pooled.scores
        vector, log_mass = pooled.vector[0].cpu().double(), scores[0].cpu().double().logsumexp(0)
        self._log_mass = log_mass.logaddexp(self._log_mass.to(log_mass))
        self._vector = readout.head.merge(self._vector, vector, (log_mass - self._log_mass).exp()) if start else vector
        self._state_sum = self._state_sum + joined[0].sum(0).cpu().double()
        if readout.terms:
            before = min(start, max(ORDERS) - 1)
            counts = readout.terms.counts(self._ids[start - before : self._read].long(), before)
            self._counts = self._counts + counts.cpu()

    def outputs(self) -> Outputs:
        device = self._ids.device
        vector = self._vector.float().to(device)
        mean = (self._state_sum / self._read).float().to(device)
        if terms := self._readout.terms:
            vector = torch.cat([vector, terms.from_counts(mean, self._counts.float().to(device))])
        return Outputs(self._readout.classify(vector[None]).cpu(), mean[None].cpu())
