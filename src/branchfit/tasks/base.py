"""The task contract: the loss, the decision and the metrics."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar, Self

from torch import Tensor

from branchfit.data.records import Cell
from branchfit.spec import Spec

Metrics = dict[str, float]


class Task(Spec, ABC):
    """Its fields are settings until `fitted` completes them from the labels. They are saved with the head."""

    headline: ClassVar[tuple[str, ...]]
    """The metrics that a summary shows."""
    labels: tuple[str, ...] = ()
    """One for each logit."""

    @abstractmethod
    def fitted(self, cells: Sequence[Cell]) -> Self: ...

    @abstractmethod
    def targets(self, cells: Sequence[Cell]) -> Tensor: ...

    def unseen_labels(self, cells: Sequence[Cell]) -> str | None:
        """A warning about rows to score that the model cannot get right."""
        return None

    @abstractmethod
    def loss(self, logits: Tensor, targets: Tensor, smoothing: float = 0) -> Tensor: ...

    @abstractmethod
    def probabilities(self, logits: Tensor) -> Tensor: ...

    def centred(self, scores: Tensor) -> Tensor:
        """Logits or shares of them [..., outputs], less any part that cannot change a prediction. Linear."""
        return scores

    @abstractmethod
    def decide(self, logits: Tensor) -> list[Any]: ...

    @abstractmethod
    def predictions(self, logits: Tensor) -> list[dict[str, Any]]:
        """The decisions as JSON objects."""

    @abstractmethod
    def metrics(self, logits: Tensor, targets: Tensor) -> Metrics: ...

    @abstractmethod
    def constant_logits(self, targets: Tensor) -> Tensor:
        """The best answer [outputs] for these targets that ignores the text."""
