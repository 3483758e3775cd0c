"""A classifier as one ONNX file that also holds its labels and its tokenizer."""

import base64
import json
import logging
import tempfile
import warnings
from pathlib import Path

import onnx
import torch

from branchfit.data.batches import length_mask, padded
from branchfit.errors import BranchFitError
from branchfit.files import atomic
from branchfit.inference.export_graph import OnnxClassifier
from branchfit.inference.model import Model, only_head
from branchfit.nn.encoders.base import OneWay
from branchfit.nn.kernels.int8.operator import runtime
from branchfit.store.head import SavedHead

_OPSET = 18
_TOLERANCE = 1e-4
_TRIAL_TEXTS = ("", "A short text.", "A longer text, which is read in more than one window. " * 30)


def export_onnx(model: Model, head_name: str | None, out: Path) -> float:
    """Writes the file only if ONNX Runtime agrees with the model. Gives their largest difference."""
    if not (stacks := model.encoder.one_way_stacks()):
        kind = model.encoder.spec.kind
        raise BranchFitError(f"only an AWD-LSTM can be exported, and this encoder is {kind!r}: use branchfit serve")
    heads = model.load_heads([] if head_name is None else [head_name])
    head = heads[only_head(heads, "--head NAME")]
    if head.readout.terms:
        raise BranchFitError("a hybrid head cannot be exported: use branchfit serve, or train with head=branching")
    graph = _traced(stacks, head)
    onnx.helper.set_model_props(graph, _metadata(model, head))
    content = graph.SerializeToString()
    difference = _difference(content, model, head)
    with atomic(out) as scratch:
        scratch.write_bytes(content)
    return difference


def _traced(stacks: list[OneWay], head: SavedHead) -> onnx.ModelProto:
    module, mask = OnnxClassifier(stacks, head).eval(), length_mask([7, 4])
    free = {0: "batch", 1: "tokens"}
    # The exporter's notes are about torchvision and its own internals.
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"):
        program = torch.onnx.export(
            module,
            (mask.long(), mask),
            input_names=["ids", "mask"],
            output_names=module.outputs,
            dynamic_shapes=(free, free),
            opset_version=_OPSET,
            dynamo=True,
            verbose=False,
        )
    assert program is not None
    graph: onnx.ModelProto = program.model_proto
    for node in graph.graph.node:
        # Stack traces, with the paths of the machine that exported it.
        del node.metadata_props[:]
    return graph


def _metadata(model: Model, head: SavedHead) -> dict[str, str]:
    description = {
        "task": head.description.task.model_dump(mode="json", exclude={"origin"}),
        "fields": head.description.text,
        "tokenizer": model.tokenizer.kind,
    }
    with tempfile.TemporaryDirectory() as folder:
        model.tokenizer.save(Path(folder))
        files = {path.name: base64.b64encode(path.read_bytes()).decode() for path in Path(folder).iterdir()}
    return files | {"branchfit": json.dumps(description)}


def _difference(content: bytes, model: Model, head: SavedHead) -> float:
    """At a batch size and lengths other than those traced."""
    documents = [(text,) * len(head.description.text) for text in _TRIAL_TEXTS]
    ids, mask = padded(model.tokenizer.encode(documents), model.compute.device)
    session = runtime().InferenceSession(content, providers=["CPUExecutionProvider"])
    [logits] = session.run(["logits"], {"ids": ids.numpy(), "mask": mask.numpy()})
    expected = model.logits(documents, {"": head})[""]
    difference = float((torch.from_numpy(logits) - head.description.task.offset - expected).abs().max())
    # A regression's values can be too large for fp32 to hold to four decimals.
    if not difference <= _TOLERANCE * max(1, float(expected.abs().max())):
        raise BranchFitError(
            f"ONNX Runtime's logits differ from the model's by {difference:.1e}, so nothing was written: "
            "upgrade onnxruntime, onnxscript and torch"
        )
    return difference
