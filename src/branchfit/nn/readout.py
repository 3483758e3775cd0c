"""All that a classifier has above its encoder: the layers that it reads, and its head. Always fp32."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor, nn

from branchfit.nn.heads import HEADS, HeadSpec
from branchfit.nn.heads.base import Attribution, Pooled
from branchfit.nn.layers import JOINS, LayersSpec
from branchfit.nn.randomness import drawing_from


class Readout(nn.Module):
    mean: Tensor
    scale: Tensor
    calibration: Tensor
    """A scale and a shift for each logit."""

    def __init__(
        self,
        layers: LayersSpec,
        head: HeadSpec,
        encoder_widths: Sequence[int],
        outputs: int,
        drop_mult: float = 1,
        seed: int = 0,
    ) -> None:
        super().__init__()
        self.layers_spec, self.head_spec, self.outputs = layers, head, outputs
        self.selection = layers.selection(len(encoder_widths))
        with drawing_from(torch.Generator().manual_seed(seed)):
            self.join = JOINS[layers.kind]([encoder_widths[layer] for layer in self.selection.layers])
            self.head = HEADS[head.kind](head, self.join.width, outputs, drop_mult)
        self.register_buffer("calibration", torch.cat([torch.ones(outputs), torch.zeros(outputs)]))
        if layers.standardise:
            self.register_buffer("mean", torch.zeros(self.join.width))
            self.register_buffer("scale", torch.ones(self.join.width))

    @torch.no_grad()
    def standardise_on(self, batches: Iterable[tuple[list[Tensor], Tensor]]) -> None:
        """Fix each feature's mean and scale from these states, so that one rate suits every encoder."""
        tokens = torch.cat([self.join(layers)[mask][:4096] for layers, mask in batches])
        spread = tokens.std(0, correction=0)
        self.mean.copy_(tokens.mean(0))
        # A feature that hardly moves here may move on other text, and must not then swamp the rest.
        self.scale.copy_(1 / spread.clamp(min=0.1 * spread.mean().item() + 1e-6))

    def calibrate(self, scale: Tensor, shift: Tensor) -> None:
        """Follow the logits with one more scale and shift."""
        scales, shifts = self.calibration.view(2, -1)
        scales.mul_(scale.to(scales))
        shifts.mul_(scale.to(scales)).add_(shift.to(scales))

    def pool(self, layers: list[Tensor], mask: Tensor) -> Pooled:
        with torch.autocast(mask.device.type, enabled=False):
            states = self.join(layers)
            if self.layers_spec.standardise:
                states = torch.addcmul(-self.mean * self.scale, states, self.scale)
            return self.head.pool(states, mask)

    def classify(self, vector: Tensor) -> Tensor:
        with torch.autocast(vector.device.type, enabled=False):
            scales, shifts = self.calibration.view(2, -1)
            logits: Tensor = self.head.classify(vector) * scales + shifts
            return logits

    def attribute(self, pooled: Pooled, mask: Tensor) -> Attribution | None:
        """Adds up to what `classify` gives."""
        parts = self.head.attribute(pooled, mask)
        scales, shifts = self.calibration.view(2, -1)
        return parts and Attribution(parts.contributions * scales, parts.bias * scales + shifts)
