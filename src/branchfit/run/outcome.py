"""What a run leaves for its report and its trackers."""

from dataclasses import dataclass, field

from torch import Tensor

from branchfit.data.labelled import Labelled
from branchfit.nn.readout import Readout
from branchfit.tasks.base import Metrics, Task

History = list[Metrics]
"""What was logged, a row for each logged step."""


@dataclass(frozen=True)
class Scored:
    """What a saved head made of one split."""

    head: str
    split: str
    task: Task
    rows: Labelled
    targets: Tensor
    logits: Tensor
    fold_readouts: dict[int, Readout] = field(default_factory=dict)
    """By row, what scored it in the saved head's place, under cross-validation."""


@dataclass
class Outcome:
    encoder: str
    metrics: Metrics
    warnings: list[str] = field(default_factory=list)
    scored: list[Scored] = field(default_factory=list)
    method: str = ""
    """What was trained, in words, where the run chose that itself."""
    training: dict[str, Labelled] = field(default_factory=dict)
    """By head, the labelled rows that it learned."""

    def drop_validation_scores(self) -> None:
        """Against a language model's labels, on rows that were chosen and then sifted, they would only mislead."""
        self.metrics = {
            key: score for key, score in self.metrics.items() if {"validation", "curve"}.isdisjoint(key.split("/")[:2])
        }
