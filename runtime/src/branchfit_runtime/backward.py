"""A transformer's contributions, through the file's graph of a backward pass, a window at a time."""

from functools import cached_property
from typing import Any

import numpy as np

from .file import ExportedFile
from .sessions import open_session
from .tasks import Floats, finite
from .tokenizer import Ids
from .windows import Windowing


class Backward:
    def __init__(self, file: ExportedFile, description: dict[str, Any], threads: int | None) -> None:
        self._file = file
        self._threads = threads
        self._settings = description["relevance"]
        self._windowing = Windowing(**description["window"])

    @cached_property
    def _windows(self) -> Any:
        """Opened at the first explanation, since it holds another copy of the weights."""
        return open_session(self._file.relevance_model(self._settings["shared"]), self._threads)

    @cached_property
    def _ngrams(self) -> Any:
        return open_session(self._file.attached("ngrams.onnx"), self._threads)

    def relevance(self, ids: Ids, outputs: dict[str, Floats], targets: Floats) -> tuple[Floats | None, Floats]:
        """The attention [tokens], if the head shows it, and the relevance [tokens, targets].

        `outputs` are those of the head's graph. Each of `targets` weighs the logits into one number to explain.
        """
        attention = np.exp(outputs["scores"] - outputs["scores"].max())
        attention /= attention.sum()
        relevance = np.zeros((len(ids), len(targets)))
        levels = np.zeros_like(relevance)
        tokens = ids.astype(np.int64)
        for part in self._windowing.cut(0, len(ids)):
            positions = self._windowing.tokens(part, np.arange(len(ids)))
            kept = np.zeros(len(positions), bool)
            kept[self._windowing.kept(part)] = True
            is_last = kept & (positions == len(ids) - 1)
            window = {"ids": tokens[positions], "kept": kept, "is_last": is_last, "attention": attention[positions]}
            feed = {name: values[None] for name, values in window.items()}
            shares, level = self._windows.run(None, feed | {"totals": outputs["totals"], "targets": targets})
            relevance[positions] += shares.T
            levels[positions[kept]] = level.T
        relevance += levels - levels.mean(0)
        if self._settings["ngrams"]:
            [by_output] = self._ngrams.run(None, {"ids": tokens[None]})
            relevance += by_output @ targets.T
        return attention if self._settings["attention"] else None, finite(relevance)
