"""The graph that carries relevance back through one window.

It is a trace of `window_relevance`, backward pass and all, so the rules are those of `nn/relevance.py`.
"""

import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import onnx
import torch
from numpy.typing import NDArray
from onnx import helper, numpy_helper
from torch import Tensor, fx
from torch._decomp import core_aten_decompositions
from torch.fx.experimental.proxy_tensor import make_fx

from branchfit.features.relevance import window_relevance
from branchfit.inference.export.check import open_session
from branchfit.inference.export.operators import OPERATORS, operator_name
from branchfit.inference.export.tracing import OPSET
from branchfit.inference.export.writer import TARGET, GraphWriter, Value, content_key, element_type, weight_names
from branchfit.nn.encoders.hub import HubEncoder
from branchfit.nn.encoders.packing import first_position
from branchfit.nn.readout import Readout, Totals

_TOLERANCE = 1e-3
# Some architectures take another path on a long text, so they are tried on a whole window. The BERT family does not.
_BERT_TRIAL_TOKENS = 48
_IR_VERSION = 10
# The graph's inputs for a window. The targets follow them.
_INPUTS = ("ids", "kept", "is_last", "attention", "totals")


class RelevanceGraph(NamedTuple):
    graph: onnx.GraphProto
    weights: dict[str, NDArray[Any]]

    def attach_to(self, classifier: onnx.ModelProto) -> list[str]:
        """Gives the names of the classifier's weights that it reads, which the file holds only once."""
        present = weight_names(classifier)
        # This is ONNX's place for a graph that reads the main one's weights. Engines pass over it.
        graph = classifier.training_info.add().algorithm
        shared = set()
        for name, weight in self.weights.items():
            if same := present.get(content_key(weight)):
                graph.node.append(helper.make_node("Identity", [same], [name]))
                shared.add(same)
            elif weight.ndim == 2 and (transposed := present.get(content_key(weight.T))):
                graph.node.append(helper.make_node("Transpose", [transposed], [name], perm=[1, 0]))
                shared.add(transposed)
            else:
                graph.initializer.append(numpy_helper.from_array(weight, name))
        graph.MergeFrom(self.graph)
        return sorted(shared)


def relevance_graph(encoder: HubEncoder, readout: Readout) -> RelevanceGraph:
    """It raises if the architecture cannot be traced, or if the graph then disagrees with it."""
    width = readout.join.width

    def of_window(
        ids: Tensor, kept: Tensor, is_last: Tensor, attention: Tensor, totals: Tensor, target: Tensor
    ) -> tuple[Tensor, Tensor]:
        # The views fix every size but the tokens'.
        tokens, mean = totals.view(1 + width).split([1, width])
        whole_text = Totals(tokens, mean[None], attention)
        targets = target.view(1, 1, readout.outputs)
        real = torch.ones_like(kept)
        shares, levels = window_relevance(encoder, readout, ids, real, kept, is_last, whole_text, targets)
        return shares[0, :, 0], levels[0]

    # The tracer takes sizes that are equal for one size.
    tokens = min({5, 6, 7} - {1 + width, readout.outputs})
    example = _window(encoder, readout, tokens)
    rewritten = {key: rule for key, rule in core_aten_decompositions().items() if operator_name(key) not in OPERATORS}
    traced = make_fx(of_window, rewritten, "symbolic", _allow_non_fake_inputs=True)(*example)
    traced.graph.eliminate_dead_code()
    written = _written(traced)
    longest = encoder.windowing.length
    if first_position(encoder.model.config) is not None:
        longest = min(longest, _BERT_TRIAL_TOKENS)
    _check(written, of_window, [_window(encoder, readout, tokens) for tokens in (2, longest)])
    return written


def _window(encoder: HubEncoder, readout: Readout, tokens: int) -> tuple[Tensor, ...]:
    """Random inputs."""
    generator = torch.Generator().manual_seed(0)
    ids = torch.randint(encoder.vocab_size, (1, tokens), generator=generator)
    slots = torch.arange(tokens)[None]
    everywhere = torch.ones_like(ids, dtype=torch.bool)
    with torch.no_grad():
        totals = readout.totals([encoder.read_windows(ids, everywhere, readout.selection)])
    target = torch.randn(readout.outputs, generator=generator)
    return ids, slots > 0, slots == tokens - 1, totals.attention, torch.cat([totals.tokens, totals.mean[0]]), target


def _written(traced: fx.GraphModule) -> RelevanceGraph:
    placeholders = traced.graph.find_nodes(op="placeholder")
    names = (*_INPUTS, TARGET)
    values: dict[fx.Node, Any] = {
        node: Value(name, node.meta["val"]) for node, name in zip(placeholders, names, strict=True)
    }
    writer = GraphWriter(values[placeholders[0]])
    *steps, output = list(traced.graph.nodes)[len(placeholders) :]
    for node in steps:
        values[node] = _write(writer, traced, node, *fx.map_arg((node.args, node.kwargs), values.__getitem__))
    shares, level = (values[node].name for node in output.args[0])
    types = [element_type(node.meta["val"].dtype) for node in placeholders]
    shapes: list[Any] = [*4 * [[1, "tokens"]], ["totals"], ["targets", "outputs"]]
    inputs = list(map(helper.make_tensor_value_info, (*_INPUTS, "targets"), types, shapes))
    return RelevanceGraph(writer.graph(inputs, {"relevance": shares, "level": level}), writer.weights)


def _write(writer: GraphWriter, traced: fx.GraphModule, node: fx.Node, arguments: Any, options: Any) -> Any:
    """The node's result: a value, a list of them, or a size."""
    if node.op == "get_attr":
        weight = getattr(traced, str(node.target))
        return Value(writer.constant(weight, weight.dtype), weight)
    if node.target is operator.getitem:
        return operator.getitem(*arguments)
    result = node.meta["val"]
    if not isinstance(result, Tensor | list | tuple):
        return result
    if operator_name(node.target) not in OPERATORS:
        raise NotImplementedError(f"the operator {node.target}")
    names = OPERATORS[operator_name(node.target)](writer, result, *arguments, **options)
    return Value(names, result) if isinstance(result, Tensor) else list(map(Value, names, result))


def _check(written: RelevanceGraph, of_window: Callable[..., Any], windows: list[tuple[Tensor, ...]]) -> None:
    model = helper.make_model(written.graph, ir_version=_IR_VERSION, opset_imports=[helper.make_opsetid("", OPSET)])
    model.graph.initializer.extend(numpy_helper.from_array(weight, name) for name, weight in written.weights.items())
    session = open_session(model.SerializeToString())
    for *inputs, target in windows:
        feed = {name: values.numpy() for name, values in zip(_INPUTS, inputs, strict=True)}
        outputs = session.run(None, feed | {"targets": target.numpy()[None]})
        for output, expected in zip(outputs, of_window(*inputs, target), strict=True):
            difference = np.abs(output - expected.numpy(force=True)).max()
            if not difference <= _TOLERANCE * max(1, expected.abs().max().item()):
                raise ArithmeticError(f"a difference of {difference:.1e}")
