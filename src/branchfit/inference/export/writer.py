"""An ONNX graph, written node by node, for a function of a text's tokens and of one target.

The nodes that depend on the target form the body of a `Scan` over several. So the others run once for all targets.
"""

import hashlib
from collections.abc import Iterable, Mapping, Sequence
from functools import reduce
from typing import Any, NamedTuple

import numpy as np
import onnx
import torch
from numpy.typing import NDArray
from onnx import helper, numpy_helper
from torch import SymInt, Tensor

Size = int | SymInt
TARGET = "target"
# Before every name, since the graph shares weights with another, whose names it must not repeat.
_PREFIX = "r"
_SIZE_OPERATORS = {"Add": "Add", "Mul": "Mul", "Pow": "Pow", "Max": "Max", "Min": "Min", "FloorDiv": "Div"}


class Value(NamedTuple):
    name: str
    traced: Tensor
    """It has only a type and a shape."""


class GraphWriter:
    def __init__(self, ids: Value) -> None:
        """`ids` are [1, tokens]. Every size is a number, or an expression of those tokens."""
        self.weights: dict[str, NDArray[Any]] = {}
        self._once: list[onnx.NodeProto] = []
        self._by_target: list[onnx.NodeProto] = []
        self._depends_on_target = {TARGET}
        self._names: dict[object, str] = {}
        self._ids = ids

    def node(self, operator: str, *inputs: str, **attributes: Any) -> str:
        """The name of its output. The same node is written once."""
        key = (operator, inputs, repr(attributes))
        if key not in self._names:
            name = self._new_name(key)
            node = helper.make_node(operator, inputs, [name], **attributes)
            if self._depends_on_target.isdisjoint(inputs):
                self._once.append(node)
            else:
                self._by_target.append(node)
                self._depends_on_target.add(name)
        return self._names[key]

    def constant(self, values: Any, dtype: torch.dtype = torch.int64) -> str:
        array = torch.as_tensor(values, dtype=dtype).detach().numpy()
        key = content_key(array)
        if key not in self._names:
            self.weights[self._new_name(key)] = array
        return self._names[key]

    def cast(self, operand: Value | Size | float, dtype: torch.dtype) -> str:
        if isinstance(operand, Value):
            name, given = operand.name, operand.traced.dtype
        elif isinstance(operand, SymInt):
            name, given = self._size(operand.node.expr), torch.int64
        else:
            return self.constant(operand, dtype)
        return name if given == dtype else self.node("Cast", name, to=element_type(dtype))

    def sizes(self, sizes: Iterable[Size]) -> str:
        """As a vector."""
        expressions = [size.node.expr if isinstance(size, SymInt) else size for size in sizes]
        if all(map(_is_number, expressions)):
            return self.constant(list(map(int, expressions)))
        parts = [
            self.constant([int(size)])
            if _is_number(size)
            else self.node("Unsqueeze", self._size(size), self.constant([0]))
            for size in expressions
        ]
        return self.node("Concat", *parts, axis=0)

    def graph(self, inputs: Sequence[onnx.ValueInfoProto], outputs: Mapping[str, str]) -> onnx.GraphProto:
        """Without its weights. The last input holds the targets. Each output is a vector for each target."""

        def floats(name: str, *shape: str | None) -> onnx.ValueInfoProto:
            return helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, shape)

        body_outputs = [floats(name, None) for name in outputs.values()]
        body = helper.make_graph(self._by_target, "backward", [floats(TARGET, "outputs")], body_outputs)
        scan = helper.make_node("Scan", [inputs[-1].name], list(outputs), body=body, num_scan_inputs=1)
        stacked = [floats(name, "targets", None) for name in outputs]
        return helper.make_graph([*self._once, scan], "relevance", inputs, stacked)

    def _size(self, expression: Any) -> str:
        if _is_number(expression):
            return self.constant(int(expression))
        if expression.is_Symbol:
            return self.node("Gather", self.node("Shape", self._ids.name), self.constant(1))
        operator = _SIZE_OPERATORS[type(expression).__name__]
        return reduce(lambda left, right: self.node(operator, left, right), map(self._size, expression.args))

    def _new_name(self, key: object) -> str:
        return self._names.setdefault(key, f"{_PREFIX}{len(self._names)}")


def _is_number(expression: Any) -> bool:
    return isinstance(expression, int) or bool(expression.is_Integer)


def element_type(dtype: torch.dtype) -> int:
    return int(numpy_helper.from_array(torch.zeros(0, dtype=dtype).numpy()).data_type)


def content_key(array: NDArray[Any]) -> tuple[object, ...]:
    """Equal for equal arrays."""
    return array.dtype.str, array.shape, hashlib.sha256(np.ascontiguousarray(array).data).digest()


def weight_names(model: onnx.ModelProto) -> dict[tuple[object, ...], str]:
    """By each weight's `content_key`."""
    return {content_key(numpy_helper.to_array(weight)): weight.name for weight in model.graph.initializer}
