"""Run the graphs in ONNX Runtime, at a batch size and lengths other than those traced, against the model."""

from typing import Any

import numpy as np
import torch

from branchfit.data.batches import padded
from branchfit.errors import BranchFitError
from branchfit.inference.export.graphs import STATES
from branchfit.inference.model import Model
from branchfit.runtime import sessions
from branchfit.store.head import SavedHead

_TOLERANCE = 1e-4
# States are then rounded to fp16, which magnifies the last bit of an encoder's own pooling.
_INT8_TOLERANCE = 1e-3
_TRIAL_TEXTS = ("", "A short text.", "A longer text, which is read in more than one window. " * 30)


@torch.no_grad()
def largest_difference(classifier: bytes, reader: bytes, model: Model, head: SavedHead, longest: int | None) -> float:
    """`longest` is the most tokens that the classifier's graph takes."""
    documents = [(text,) * len(head.description.text) for text in _TRIAL_TEXTS]
    ids, mask = padded([own[:longest] for own in model.tokenizer.encode(documents)], model.compute.device)
    readout = head.readout
    layers = [layer.to(model.compute.dtype) for layer in model.encoder(ids, mask, readout.selection)]
    expected = readout.classify(readout.pool(layers, mask, ids).vector).numpy()
    feed = {"ids": ids.numpy(), "mask": mask.numpy()}
    [logits] = open_session(classifier, as_written=model.is_int8_transformer).run(["logits"], feed)
    in_parts = _read_in_parts(open_session(reader), ids[-1:], readout.join(layers)[-1:])
    found = np.vstack([logits, in_parts]) - head.description.task.offset
    difference = float(np.abs(found - np.vstack([expected, expected[-1]])).max())
    tolerance = _INT8_TOLERANCE if model.is_int8_transformer else _TOLERANCE
    # A regression's values can be too large for fp32 to hold to four decimals.
    if not difference <= tolerance * max(1, np.abs(expected).max()):
        raise BranchFitError(
            f"ONNX Runtime's logits differ from the model's by {difference:.1e}, so nothing was written: "
            "upgrade onnxruntime, onnxscript and torch"
        )
    return difference


def _read_in_parts(session: Any, ids: torch.Tensor, states: torch.Tensor) -> Any:
    memory = np.zeros(session.get_inputs()[-1].shape)
    for part in (slice(1), slice(1, None)):
        feed = {"ids": ids[:, part].numpy(), STATES: states[:, part].numpy(), "memory": memory}
        logits, memory = session.run(["logits", "next_memory"], feed)
    return logits


def open_session(content: bytes, as_written: bool = False) -> Any:
    try:
        return sessions.open_session(content, torch.get_num_threads(), as_written)
    # Its errors share no class.
    except Exception as error:
        cause = " ".join(str(error).split())[:200]
        raise BranchFitError(
            f"ONNX Runtime cannot run this architecture ({cause}): use branchfit serve, or another encoder"
        ) from None
