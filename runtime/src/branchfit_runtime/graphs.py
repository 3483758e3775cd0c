"""From ids to logits and their parts, through the file's two graphs.

The classifier's graph takes a batch of texts that each fit in a window. The head's graph takes that one's token states,
of one text, and either explains them or adds them to its memory of a longer text.
"""

import os
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .errors import BranchFitError
from .file import ExportedFile
from .tokenizer import Ids
from .windows import Windowing

Floats = NDArray[np.floating[Any]]

# In one call, with the padding. A CPU gains nothing from more.
_TOKENS = 1024
_MOST_PADDING = 64


class Graphs:
    def __init__(self, file: ExportedFile, description: dict[str, Any], threads: int | None) -> None:
        self._threads, self._outputs = threads, len(description["task"]["labels"])
        self._windowing = Windowing(**description["window"]) if description.get("window") else None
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
        logits = np.empty((len(texts), self._outputs))
        for batch in _batches([len(ids) for ids in texts], self._windowing.length if self._windowing else None):
            rows = [texts[at] for at in batch]
            is_long = self._windowing and len(rows[0]) > self._windowing.length
            logits[batch] = self.read_in_parts(rows[0])["logits"] if is_long else self._run("logits", rows)
        return finite(logits)

    def explained(self, ids: Ids) -> dict[str, Floats]:
        """All outputs of the head's graph, by name."""
        # First, since it refuses a file that has no such graph.
        memory = self._blank_memory()
        return self._run_head(ids, np.concatenate(list(self._states(ids)), 1), memory)

    def read_in_parts(self, ids: Ids) -> dict[str, Floats]:
        """As `explained`, but it holds only one window's states, and so only the logits and the totals are of use."""
        outputs = {"next_memory": self._blank_memory()}
        start = 0
        for states in self._states(ids):
            end = start + states.shape[1]
            outputs = self._run_head(ids[start:end], states, outputs["next_memory"])
            start = end
        return outputs

    def _run_head(self, ids: Ids, states: Floats, memory: Floats) -> dict[str, Floats]:
        names = [output.name for output in self._head.get_outputs()]
        outputs = self._head.run(names, {"ids": ids[None], "states": states, "memory": memory})
        return dict(zip(names, map(finite, outputs), strict=True))

    def _states(self, ids: Ids) -> Iterator[Floats]:
        """[1, tokens, width], a window at a time."""
        for window, kept in self._windowing.cut(ids) if self._windowing else [(ids, slice(None))]:
            yield self._run("states", [window])[:, kept]

    def _blank_memory(self) -> Floats:
        return np.zeros(self._head.get_inputs()[-1].shape)

    def _run(self, output: str, rows: Sequence[Ids]) -> Any:
        lengths = np.array([len(row) for row in rows])
        mask = np.arange(lengths.max()) < lengths[:, None]
        ids = np.zeros(mask.shape, np.int64)
        ids[mask] = np.concatenate(rows)
        return self._classifier.run([output], {"ids": ids, "mask": mask})[0]


def _batches(lengths: Sequence[int], window: int | None) -> Iterator[list[int]]:
    """Texts of like length go together, the longest first. One that outlasts the window goes alone."""
    batch: list[int] = []
    padding = 0
    for at in sorted(range(len(lengths)), key=lengths.__getitem__, reverse=True):
        if batch:
            longest = lengths[batch[0]]
            padding += longest - lengths[at]
            if longest * (len(batch) + 1) > _TOKENS or padding > _MOST_PADDING or longest > (window or longest):
                yield batch
                batch, padding = [], 0
        batch.append(at)
    if batch:
        yield batch


def open_session(model: bytes, threads: int | None, as_written: bool = False) -> Any:
    # ONNX Runtime would otherwise report its use to Microsoft. It reads the variable as it is imported.
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads or 0, 4
    if as_written:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"], enable_fallback=False)


def finite(values: Floats) -> Floats:
    if not np.isfinite(values).all():
        raise BranchFitError("the model's output for a text is not a finite number: train the model again")
    return values
