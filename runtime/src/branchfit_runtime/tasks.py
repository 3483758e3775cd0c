"""From logits [texts, labels] to decisions, as `branchfit.tasks` takes them."""

from abc import ABC, abstractmethod
from itertools import compress
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from .errors import BranchFitError
from .graphs import Floats


class Task(ABC):
    answer: ClassVar[str]
    """The decision's key in a prediction."""

    def __init__(self, settings: dict[str, Any]) -> None:
        self.labels: list[str] = list(settings["labels"])
        weights, threshold = settings.get("class_weights") or {}, settings.get("threshold")
        self._log_weights = np.log([weights.get(label, 1) for label in self.labels])
        self.threshold = threshold if isinstance(threshold, float) else None
        self.positive_label = settings.get("positive_label")

    @abstractmethod
    def probabilities(self, logits: Floats) -> NDArray[np.float32]: ...

    @abstractmethod
    def decide(self, logits: Floats) -> list[Any]: ...

    def targets(self, labels: list[str]) -> NDArray[np.float32]:
        """[labels, outputs]: how the logits are weighed into the one that an explanation shows for each."""
        return np.array([[label == output for output in self.labels] for label in labels], np.float32)

    def prediction(self, logits: Floats) -> dict[str, Any]:
        """Of one text's logits."""
        probabilities = dict(zip(self.labels, self.probabilities(logits[None])[0].tolist(), strict=True))
        return {self.answer: self.decide(logits[None])[0], "probabilities": probabilities}


class SingleLabel(Task):
    answer = "label"

    def probabilities(self, logits: Floats) -> NDArray[np.float32]:
        odds = np.exp(logits - logits.max(1, keepdims=True))
        return np.asarray(odds / odds.sum(1, keepdims=True), np.float32)

    def targets(self, labels: list[str]) -> NDArray[np.float32]:
        return super().targets(labels) - np.float32(1 / len(self.labels))

    def decide(self, logits: Floats) -> list[str]:
        if self.threshold is None:
            chosen = (logits + self._log_weights).argmax(1)
        else:
            positive = self.labels.index(str(self.positive_label))
            chosen = np.where(self.probabilities(logits)[:, positive] >= self.threshold, positive, 1 - positive)
        return [self.labels[index] for index in chosen]


class MultiLabel(Task):
    answer = "labels"

    def probabilities(self, logits: Floats) -> NDArray[np.float32]:
        return np.asarray(np.exp(-np.logaddexp(0, -logits)), np.float32)

    def decide(self, logits: Floats) -> list[list[str]]:
        if self.threshold is None:
            chosen = logits + self._log_weights >= 0
        else:
            chosen = self.probabilities(logits) >= self.threshold
        return [list(compress(self.labels, row)) for row in chosen]


class Regression(Task):
    answer = "value"

    def probabilities(self, logits: Floats) -> NDArray[np.float32]:
        raise BranchFitError("a regression gives values, not probabilities: use predict")

    def decide(self, logits: Floats) -> list[float]:
        return list(logits[:, 0].tolist())

    def prediction(self, logits: Floats) -> dict[str, Any]:
        return {self.answer: float(logits[0])}


TASKS: dict[str, type[Task]] = {"single_label": SingleLabel, "multi_label": MultiLabel, "regression": Regression}
