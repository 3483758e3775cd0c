"""Which of an encoder's layers a head reads, and how they become one tensor.

mix = γ·Σ softmax(w)ₖ·hₖ    (ELMo: Peters et al., 2018)
"""

from collections.abc import Callable, Sequence
from typing import Annotated, Literal

import torch
from pydantic import BeforeValidator, Field, PositiveInt
from torch import Tensor, nn
from torch.nn import functional

from branchfit.errors import BranchFitError
from branchfit.nn.encoders.base import LayerSelection
from branchfit.nn.randomness import Linear
from branchfit.spec import Spec, listed


class LayersSpec(Spec):
    kind: Literal["last", "concat", "mix"] = "last"
    index: Annotated[tuple[PositiveInt, ...], BeforeValidator(listed), Field(min_length=1)] | None = None
    """The layers to read, counted from 1. Null stands for the last under `last`, and otherwise for all."""
    cells: bool = False
    standardise: bool = True

    def selection(self, depth: int) -> LayerSelection:
        chosen = self.index or ([depth] if self.kind == "last" else range(1, depth + 1))
        if max(chosen) > depth:
            raise BranchFitError(f"layers.index asks for layer {max(chosen)}: this encoder has layers 1 to {depth}")
        return LayerSelection(tuple(sorted({layer - 1 for layer in chosen})), self.cells)


class Join(nn.Module):
    """Lays layers side by side."""

    def __init__(self, widths: Sequence[int]) -> None:
        super().__init__()
        self.width = sum(widths)

    def forward(self, layers: list[Tensor]) -> Tensor:
        return (torch.cat(layers, -1) if layers[1:] else layers[0]).float()

    def shares(self) -> list[float]:
        """Each layer's learned weight, if it has one."""
        return []


class Mix(Join):
    def __init__(self, widths: Sequence[int]) -> None:
        super().__init__([min(widths)])
        self.projections = nn.ModuleList(
            nn.Identity() if width == self.width else Linear(width, self.width, bias=False) for width in widths
        )
        self.scores = nn.Parameter(torch.zeros(len(widths)))
        self.gamma = nn.Parameter(torch.ones(()))

    def forward(self, layers: list[Tensor]) -> Tensor:
        mixed = torch.zeros((), device=self.gamma.device)
        for layer, project, share in zip(layers, self.projections, self.gamma * self.scores.softmax(0), strict=True):
            # Normalised by token: statistics over the batch would tie a text's result to its neighbours.
            mixed = mixed + share * functional.layer_norm(project(layer.float()), [self.width])
        return mixed

    def shares(self) -> list[float]:
        return list(self.scores.softmax(0).tolist())


JOINS: dict[str, Callable[[Sequence[int]], Join]] = {"last": Join, "concat": Join, "mix": Mix}
