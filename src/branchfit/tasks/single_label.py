"""One label out of several."""

from collections import Counter
from collections.abc import Sequence
from typing import Any, Literal, Self

import torch
from pydantic import PositiveFloat
from torch import Tensor
from torch.nn import functional

from branchfit.data.records import Cell
from branchfit.errors import BranchFitError
from branchfit.tasks.base import Metrics, Task

MAX_CLASSES = 10_000


class SingleLabel(Task):
    headline = ("accuracy", "macro_f1", "average_precision")
    kind: Literal["single_label"] = "single_label"
    class_weights: Literal["balanced"] | dict[str, PositiveFloat] | None = None
    positive_label: str | None = None

    def fitted(self, cells: Sequence[Cell]) -> Self:
        counts = Counter(map(_label, cells))
        labels = tuple(sorted(counts))
        if len(labels) < 2:
            raise BranchFitError(f"every training row has the label {labels[0]!r}: give rows of two classes or more")
        if len(labels) > MAX_CLASSES:
            raise BranchFitError(f"{len(labels):,} classes are over the limit of {MAX_CLASSES:,}: check data.label")
        weights = self.class_weights
        if weights == "balanced":
            weights = {label: len(cells) / len(labels) / counts[label] for label in labels}
        named = {"class_weights": list(weights or ()), "positive_label": [self.positive_label or labels[0]]}
        for key, names in named.items():
            if unknown := [name for name in names if name not in counts]:
                raise BranchFitError(f"task.{key} names {unknown[0]!r}: use one of {', '.join(map(repr, labels[:20]))}")
        rarer = min(reversed(labels), key=counts.__getitem__) if len(labels) == 2 else None
        return self.model_copy(
            update={"labels": labels, "class_weights": weights, "positive_label": self.positive_label or rarer}
        )

    def targets(self, cells: Sequence[Cell]) -> Tensor:
        """A label that training never saw gets an index past the logits, so its rows count as wrong."""
        index = {label: position for position, label in enumerate(self.labels)}
        if cells and not any(_label(cell) in index for cell in cells):
            raise BranchFitError(
                f"no row to score has one of the model's labels ({', '.join(map(repr, self.labels[:20]))}), "
                f"and the first has {cells[0]!r}: spell the labels as in training"
            )
        return torch.tensor([index.setdefault(_label(cell), len(index)) for cell in cells], dtype=torch.long)

    def unseen_labels(self, cells: Sequence[Cell]) -> str | None:
        known = set(self.labels)
        if unseen := [cell for cell in cells if cell not in known]:
            return f"rows whose label training never saw count as wrong: {len(unseen):,}, the first with {unseen[0]!r}"
        return None

    def loss(self, logits: Tensor, targets: Tensor, smoothing: float = 0) -> Tensor:
        weight = None
        if isinstance(self.class_weights, dict):
            weight = logits.new_tensor([self.class_weights.get(label, 1.0) for label in self.labels])
        unseen = len(self.labels)
        return functional.cross_entropy(
            logits, targets.clamp(max=unseen), weight, ignore_index=unseen, label_smoothing=smoothing
        )

    def probabilities(self, logits: Tensor) -> Tensor:
        return logits.softmax(-1)

    def centred(self, scores: Tensor) -> Tensor:
        return scores - scores.mean(-1, keepdim=True)

    def decide(self, logits: Tensor) -> list[str]:
        return [self.labels[index] for index in logits.argmax(-1).tolist()]

    def predictions(self, logits: Tensor) -> list[dict[str, Any]]:
        return [
            {"label": label, "probabilities": dict(zip(self.labels, row, strict=True))}
            for label, row in zip(self.decide(logits), self.probabilities(logits).tolist(), strict=True)
        ]

    def metrics(self, logits: Tensor, targets: Tensor) -> Metrics:
        # Imported here, since predicting needs none of it and should start fast.
        from torchmetrics.functional import classification as measures

        classes = max(len(self.labels), int(targets.max()) + 1)
        decided, probabilities = logits.argmax(-1), self.probabilities(logits.double())
        scores = {
            "accuracy": measures.multiclass_accuracy(decided, targets, classes, average="micro"),
            "macro_f1": measures.multiclass_f1_score(decided, targets, classes, average="macro"),
        }
        ranked = [self.labels.index(self.positive_label)] if self.positive_label else range(len(self.labels))
        present = set(targets.tolist())
        precisions = [
            measures.binary_average_precision(probabilities[:, index], (targets == index).long())
            for index in ranked
            if index in present
        ]
        if precisions:
            scores["average_precision"] = torch.stack(precisions).mean()
        return {name: round(float(score), 7) for name, score in scores.items()}

    def constant_logits(self, targets: Tensor) -> Tensor:
        return targets.bincount(minlength=len(self.labels)).float().log()


def _label(cell: Cell) -> str:
    if not isinstance(cell, str):
        raise BranchFitError(f"the label {cell[:5]!r} is a list: give each row one label")
    return cell
