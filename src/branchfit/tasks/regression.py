"""A number for each row. The one logit is that number, less an origin that is mostly 0."""

import re
from collections.abc import Sequence
from typing import Any, Literal, Self

import numpy as np
import torch
from pydantic import PositiveFloat
from torch import Tensor
from torch.nn import functional

from branchfit.errors import BranchFitError
from branchfit.runtime.tasks import NO_PROBABILITIES
from branchfit.tasks.base import Affine, Task, finite
from branchfit.tasks.cell import Cell, Value, only_label

_NUMBER = re.compile(r"[+-]?(\d+[.,]?\d*|[.,]\d+)(e[+-]?\d+)?", re.IGNORECASE)
_THOUSANDS_OR_DECIMALS = re.compile(r"[+-]?[1-9]\d{0,2},\d{3}")
# Squared errors must fit in fp32.
_LARGEST = 1e15
# In spreads. Further from 0, the seven digits of fp32 would blur the values, as they do timestamps.
_FARTHEST_MEAN = 10_000


class Regression(Task):
    score_names = ("mae", "rmse", "r2")
    headline = ("r2", "mae", "rmse")
    constant = "the mean"
    rates = False
    loss_weight = 0.25
    kind: Literal["regression"] = "regression"
    labels: tuple[str, ...] = ("value",)
    spread: PositiveFloat = 1
    """Of the training values. Errors are measured in it, so that one rate suits any unit."""
    origin: float = 0
    """What the logit counts from."""

    @property
    def offset(self) -> float:
        return self.origin

    def cell(self, written: dict[str, Value]) -> str | None:
        text = only_label(*written.values()).strip().replace("−", "-")
        if not text:
            return None
        if _THOUSANDS_OR_DECIMALS.fullmatch(text):
            raise BranchFitError(f"the comma in {text!r} may mark thousands or decimals: write 1234 or 1.234")
        if not _NUMBER.fullmatch(text) or abs(value := float(text.replace(",", "."))) > _LARGEST:
            raise BranchFitError(f"the label {text[:40]!r} is not a plain number below 1e15: write one such as 3.5")
        return repr(value)

    def classes(self, cell: Cell) -> list[str]:
        return []

    def strata(self, cells: Sequence[Cell]) -> list[str]:
        values = np.array(cells, float)
        return list(map(str, np.searchsorted(np.quantile(values, [0.2, 0.4, 0.6, 0.8]), values)))

    def fitted(self, cells: Sequence[Cell]) -> Self:
        values = np.array(cells, float)
        if values.min() == values.max():
            raise BranchFitError(f"every training row has the value {cells[0]}: give rows that differ")
        mean, spread = float(values.mean()), float(values.std())
        return self.model_copy(update={"spread": spread, "origin": mean if abs(mean) > _FARTHEST_MEAN * spread else 0})

    def targets(self, cells: Sequence[Cell]) -> Tensor:
        return torch.from_numpy(np.array(cells, float) - self.origin).float()

    def memberships(self, targets: Tensor) -> Tensor:
        """A row is shared between the two nearest of five ranks, so that like values stay neighbours."""
        ordered = targets.sort().values
        ranks = (torch.searchsorted(ordered, targets) + torch.searchsorted(ordered, targets, right=True)) / 2
        return (1 - (4 * ranks[:, None] / len(targets) - torch.arange(5)).abs()).clamp(min=0)

    def starting_affine(self, targets: Tensor) -> Affine:
        return torch.tensor(self.spread), targets.mean()

    def loss(self, logits: Tensor, targets: Tensor, smoothing: float = 0) -> Tensor:
        return functional.mse_loss(logits[:, 0] / self.spread, targets / self.spread)

    def divergences(self, logits: Tensor, reference: Tensor, temperature: float = 1) -> Tensor:
        return ((logits - reference)[:, 0] / self.spread).square()

    def certain_logits(self, targets: Tensor) -> Tensor:
        return targets[:, None]

    def probabilities(self, logits: Tensor) -> Tensor:
        raise BranchFitError(NO_PROBABILITIES)

    def decide(self, logits: Tensor) -> list[float]:
        return list((logits[:, 0].double() + self.origin).tolist())

    def predictions(self, logits: Tensor) -> list[dict[str, Any]]:
        return [{"value": value} for value in self.decide(finite(logits))]

    def doubts(self, logits: Tensor, targets: Tensor) -> Tensor:
        errors = (logits[:, 0].double() - targets).abs()
        return errors / (errors + self.spread)

    def constant_logits(self, targets: Tensor) -> Tensor:
        return targets.mean()[None]
