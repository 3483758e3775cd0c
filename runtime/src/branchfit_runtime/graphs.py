"""From ids to logits and their parts, through the file's two graphs.

The classifier's graph takes a batch of texts that each fit in a window. The head's graph takes that one's token states,
of one text, and either explains them or adds them to its memory of a longer text.
"""

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from .batches import micro_batches, padded_ids
from .errors import BranchFitError
from .excerpts import Excerpts, excerpted
from .file import ExportedFile
from .sessions import open_session
from .tasks import Floats, finite
from .tokenizer import Ids
from .windows import Windowing

# In one call, with the padding. A CPU gains nothing from more.
_TOKENS = 1024
_MOST_PADDING = 64


class Graphs:
    def __init__(self, file: ExportedFile, description: dict[str, Any], threads: int | None) -> None:
        self._threads, self._outputs = threads, len(description["task"]["labels"])
        self._windowing = Windowing(**description["window"]) if description.get("window") else None
        self.excerpts = Excerpts(**description["excerpts"]) if "excerpts" in description else None
        self._head_graph = file.attached("head.onnx") if "format" in description else None
        if self._head_graph:
            file.add_output("states")
        # Fusing operators changes last bits, which rounding to int8 would magnify.
        self._classifier = open_session(file.content, threads, as_written=description.get("precision") == "int8")

    @cached_property
    def _head(self) -> Any:
        if self._head_graph is None:
            raise BranchFitError("a file from BranchFiT 0.1 holds no explanations: export the model again")
        return open_session(self._head_graph, self._threads)

    def logits(self, texts: Sequence[Ids]) -> Floats:
        """[texts, outputs], in fp64, since a regression's value may need it."""
        texts = excerpted(texts, self.excerpts)
        logits = np.empty((len(texts), self._outputs))
        short = []
        for at, ids in enumerate(texts):
            if self._windowing and len(ids) > self._windowing.length:
                logits[at] = self.read_in_parts(ids)["logits"]
            else:
                short.append(at)
        for batch in micro_batches([len(texts[at]) for at in short], _TOKENS, _MOST_PADDING):
            positions = [short[at] for at in batch]
            logits[positions] = self._run("logits", [texts[at] for at in positions])
        return finite(logits)

    def explained(self, ids: Ids) -> dict[str, Floats]:
        """All outputs of the head's graph, by name."""
        # First, since it refuses a file that has no such graph.
        memory = self._blank_memory()
        return self._run_head(ids, np.concatenate(list(self._states(ids)), 1), memory)

    def read_in_parts(self, ids: Ids) -> dict[str, Floats]:
        """As `explained`, but it holds only one window's states, so only the logits, totals and scores are of use."""
        outputs = {"next_memory": self._blank_memory()}
        scores = []
        start = 0
        for states in self._states(ids):
            end = start + states.shape[1]
            outputs = self._run_head(ids[start:end], states, outputs["next_memory"])
            scores.append(outputs.get("scores", np.zeros(0)))  # Release 0.2 wrote none.
            start = end
        return outputs | {"scores": np.concatenate(scores)}

    def _run_head(self, ids: Ids, states: Floats, memory: Floats) -> dict[str, Floats]:
        names = [output.name for output in self._head.get_outputs()]
        outputs = self._head.run(names, {"ids": ids[None].astype(np.int64), "states": states, "memory": memory})
        return dict(zip(names, map(finite, outputs), strict=True))

    def _states(self, ids: Ids) -> Iterator[Floats]:
        """[1, tokens, width], a window at a time."""
        if self._windowing is None:
            yield self._run("states", [ids])
            return
        for window in self._windowing.cut(0, len(ids)):
            states = self._run("states", [self._windowing.tokens(window, ids)])
            yield states[:, self._windowing.kept(window)]

    def _blank_memory(self) -> Floats:
        return np.zeros(self._head.get_inputs()[-1].shape)

    def _run(self, output: str, rows: Sequence[Ids]) -> Any:
        ids, mask = padded_ids(rows)
        return self._classifier.run([output], {"ids": ids, "mask": mask})[0]
