"""From modules to ONNX graphs."""

import logging
import warnings
from typing import Any

import onnx
import torch
from torch import Tensor, nn

from branchfit.data.batches import length_mask
from branchfit.errors import BranchFitError
from branchfit.inference.export.graphs import STATES, OnnxClassifier, OnnxNgrams, OnnxReader

OPSET = 18


def classifier_graph(module: OnnxClassifier) -> onnx.ModelProto:
    mask, free = length_mask([7, 4]), {0: "batch", 1: "tokens"}
    graph = module.encoder.completed(_traced(module, {"ids": mask.long(), "mask": mask}, (free, free)))
    # Programs unpack all the outputs, so this one stays a named value, which the runtime asks for.
    assert graph.graph.output.pop().name == STATES
    return graph


def head_graph(module: OnnxReader) -> onnx.ModelProto:
    states, mask = module.blank_text()
    inputs = {"ids": mask.long(), STATES: states, "memory": torch.zeros(sum(module.sizes), dtype=torch.float64)}
    return _traced(module, inputs, ({1: "tokens"}, {1: "tokens"}, None))


def ngrams_graph(module: OnnxNgrams) -> onnx.ModelProto:
    return _traced(module, {"ids": length_mask([5]).long()}, ({1: "tokens"},))


@torch.no_grad()
def _traced(module: nn.Module, inputs: dict[str, Tensor], free: tuple[Any, ...]) -> onnx.ModelProto:
    # The exporter's notes are about torchvision and its own internals.
    for name in ("torch.onnx", "onnxscript", "onnx_ir"):
        logging.getLogger(name).setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"):
        try:
            program = torch.onnx.export(
                module.eval(),
                tuple(inputs.values()),
                input_names=list(inputs),
                output_names=list(module(*inputs.values())),
                dynamic_shapes=free,
                opset_version=OPSET,
                dynamo=True,
                verbose=False,
            )
        except torch.onnx.OnnxExporterError as error:
            cause = str(error.__cause__ or error).strip().partition("\n")[0][:200]
            raise BranchFitError(
                f"PyTorch cannot write this architecture as ONNX ({cause}): use branchfit serve, or another encoder"
            ) from None
    assert program is not None
    graph: onnx.ModelProto = program.model_proto
    for part in (graph.graph, *graph.graph.node, *graph.graph.value_info):
        # Stack traces, with the paths of the machine that exported it.
        del part.metadata_props[:]
    return graph
