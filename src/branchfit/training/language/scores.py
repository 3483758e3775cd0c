"""A language model's validation: its windows, and its scores over all ranks."""

import warnings
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional
from torchmetrics import MeanMetric, SumMetric
from torchmetrics.classification import MulticlassAccuracy
from torchmetrics.text import Perplexity

from branchfit.data.corpus import Corpus
from branchfit.nn.lstm import State
from branchfit.tasks.base import Metrics
from branchfit.training.language.objectives import Objective
from branchfit.training.language.steps import LanguageSteps
from branchfit.training.language.streams import Streams

# Fixed, so that perplexities compare across batch sizes, seeds and numbers of ranks.
_STREAMS = 32
_MOST_TOKENS = 200_000
_FEWEST_WINDOWS_A_STREAM = 4


class ScoredWindow(NamedTuple):
    """Each is [directions, streams, window]. A target that another window holds too is `IGNORED`."""

    inputs: Tensor
    targets: Tensor


class ValidationWindows:
    """This rank's streams of the held-out text. Every rank has as many windows, though some may have no stream."""

    def __init__(self, corpus: Corpus, steps: LanguageSteps) -> None:
        window = steps.streams.window
        count = max(1, min(_STREAMS, int(corpus.lengths.sum()) // (_FEWEST_WINDOWS_A_STREAM * window)))
        self._streams = Streams(corpus, count, window, steps.objective.directions, seed=0)
        self._shard = steps.ranks.shard(count)
        self._device = steps.device

    def __len__(self) -> int:
        return self._streams.scored_windows(_MOST_TOKENS)

    def __iter__(self) -> Iterator[ScoredWindow]:
        for inputs, targets in self._streams.each_token_once(self._shard, _MOST_TOKENS):
            yield ScoredWindow(inputs.to(self._device), targets.to(self._device))


class LanguageScores(nn.Module):
    def __init__(self, vocab_size: int) -> None:
        super().__init__()
        self.loss = MeanMetric(nan_strategy="disable")
        self.perplexity = Perplexity()
        self.accuracy = MulticlassAccuracy(vocab_size, average="micro", validate_args=False)
        self.tokens = SumMetric()
        self._state: State | None = None

    def update(self, objective: Objective, window: ScoredWindow) -> None:
        """Windows must come in order, since a recurrent model carries its state from each to the next."""
        streams = window.inputs.shape[1]
        if not streams:
            return
        state = objective.initial_state(streams) if self._state is None else self._state
        guesses, self._state = objective.guess(window.inputs, window.targets, state)
        for logits, answers in guesses:
            if len(answers):
                self.loss.update(functional.cross_entropy(logits, answers, reduction="none"))
                self.perplexity.update(logits[None], answers[None])
                self.accuracy.update(logits.argmax(1), answers)
                self.tokens.update(len(answers))

    def finish(self) -> Metrics:
        """The scores of all ranks' windows since the last call. Every rank must ask."""
        metrics = {"loss": self.loss, "perplexity": self.perplexity, "accuracy": self.accuracy, "tokens": self.tokens}
        with warnings.catch_warnings():
            # A rank with no stream has had no update.
            warnings.filterwarnings("ignore", "The ``compute`` method")
            scores = {name: metric.compute() for name, metric in metrics.items()}
        for metric in metrics.values():
            metric.reset()
        self._state = None
        if not scores.pop("tokens"):
            return {}
        # JSON has no infinity, which is the perplexity of a model that rules a token out.
        scores["perplexity"] = scores["perplexity"].clamp(max=torch.finfo(torch.float32).max)
        return {f"validation/{name}": score.item() for name, score in scores.items()}
