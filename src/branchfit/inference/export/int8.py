"""A transformer in int8, as the very graph that BranchFiT runs.

Rounding to 8 bits magnifies the smallest difference, so only the same operators give a head the states that it learned
from. The trace has a placeholder for them, which is then replaced.
"""

from collections.abc import Iterable, Iterator
from dataclasses import asdict

import numpy as np
import onnx
import torch
from onnx import compose, numpy_helper, parser
from torch import Tensor

from branchfit.inference.export.encoders import OnnxEncoder
from branchfit.nn.encoders.base import LayerSelection
from branchfit.nn.encoders.compiled import CompiledEncoder

_PLACEHOLDER = "Int8Encoder"
# Before the names of traced values, so that they differ from all of the compiled graph's.
_TRACED = "traced_"


class OnnxInt8Transformer(OnnxEncoder):
    def __init__(self, encoder: CompiledEncoder, selection: LayerSelection) -> None:
        super().__init__()
        self.encoder, self.selection = encoder, selection
        self.window = asdict(encoder.windowing)

    def forward(self, ids: Tensor, mask: Tensor) -> list[Tensor]:
        shape = (len(self.selection.layers), *ids.shape, self.encoder.widths[0])
        layers = torch.onnx.ops.symbolic(
            f"branchfit::{_PLACEHOLDER}", (ids, mask), dtype=torch.float32, shape=shape, version=1
        )
        states = list(layers)
        if self.encoder.pooling and max(self.selection.layers) == len(self.encoder.widths) - 1:
            states[-1] = self.encoder.pooling(states[-1], mask)
        # Rounded as the cache of states rounds them.
        return [layer.half().float() for layer in states]

    def completed(self, traced: onnx.ModelProto) -> onnx.ModelProto:
        graph = traced.graph
        compose.add_prefix_graph(graph, _TRACED, rename_inputs=False, rename_outputs=False, inplace=True)
        compiled = onnx.load_from_string(self.encoder.graph)
        highest = f"states{max(self.selection.layers)}"
        end = next(index for index, node in enumerate(compiled.graph.node) if highest in node.output) + 1
        [placeholder] = [node for node in graph.node if node.op_type == _PLACEHOLDER]
        nodes = [
            *_packing(self.selection),
            *compiled.graph.node[:end],
            *_padding(self.selection, placeholder.output[0]),
            *(node for node in graph.node if node.op_type != _PLACEHOLDER),
        ]
        used = set(_inputs(nodes))
        constants = self.encoder.constants(self.selection)
        graph.initializer.extend(weight for weight in compiled.graph.initializer if weight.name in used)
        graph.initializer.extend(numpy_helper.from_array(np.asarray(constants[name]), name) for name in constants)
        graph.ClearField("node")
        graph.node.extend(nodes)
        # No operator of the trace changed between its opset and the compiled graph's.
        traced.ClearField("opset_import")
        traced.opset_import.extend(compiled.opset_import)
        return traced


def _packing(selection: LayerSelection) -> list[onnx.NodeProto]:
    """From `ids` and `mask` to the compiled graph's `embedded` and `runs`. Each text is a run of its own."""
    return _nodes(f"""
        along_rows = Constant <value_int = 0> ()
        along_tokens = Constant <value_int = 1> ()
        token_axis = Constant <value_ints = [1]> ()
        flat_shape = Constant <value_ints = [-1]> ()
        is_real = Reshape(mask, flat_shape)
        real = Cast <to = 7> (mask)
        padded_positions = CumSum <exclusive = 1> (real, along_tokens)
        real_ids = Compress(ids, is_real)
        real_positions = Compress(padded_positions, is_real)
        word_vectors = Gather(words, real_ids)
        position_vectors = Gather(positions, real_positions)
        embedded = Add(word_vectors, position_vectors)
        lengths = ReduceSum(real, token_axis)
        starts = CumSum <exclusive = 1> (lengths, along_rows)
        ends = Add(starts, lengths)
        by_text_shape = Shape(lengths)
        ones = Expand(token_axis, by_text_shape)
        any_width = Neg(ones)
        adapter_place = Constant <value_int = {0 if selection.adapter else -1}> ()
        adapter_places = Expand(adapter_place, by_text_shape)
        runs = Concat <axis = 1> (starts, ends, ones, lengths, any_width, adapter_places)""")


def _padding(selection: LayerSelection, output: str) -> list[onnx.NodeProto]:
    """To [layers, batch, tokens, width]. Padding repeats a text's last state."""
    gathered = "".join(f"\npadded{layer} = Gather(states{layer}, layer_slots)" for layer in selection.layers)
    return _nodes(f"""
        last_positions = Sub(lengths, ones)
        held_positions = Min(padded_positions, last_positions)
        slots = Add(starts, held_positions)
        layer_axis = Constant <value_ints = [0]> ()
        layer_slots = Unsqueeze(slots, layer_axis)
        {gathered}
        {output} = Concat <axis = 0> ({", ".join(f"padded{layer}" for layer in selection.layers)})""")


def _nodes(text: str) -> list[onnx.NodeProto]:
    return list(parser.parse_graph(f"part () => () {{ {text} }}").node)


def _inputs(nodes: Iterable[onnx.NodeProto]) -> Iterator[str]:
    """With those of the branches and loops inside them."""
    for node in nodes:
        yield from node.input
        for attribute in node.attribute:
            yield from _inputs(attribute.g.node)
