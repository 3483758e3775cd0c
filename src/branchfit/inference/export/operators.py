"""ATen's operators as ONNX nodes, for a trace that includes a backward pass.

PyTorch's exporter would trace such a graph twice more, which takes minutes for a small transformer. Each function takes
the writer, the traced result and the operator's own arguments, and gives the result's name. None knows of relevance.
"""

import math
from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor

from branchfit.inference.export.writer import GraphWriter, Size, Value

Operator = Callable[..., Any]
_Operand = Value | Size | float
_LAST = 2**63 - 1


def _plain(operator: str) -> Operator:
    def write(writer: GraphWriter, result: Tensor, *operands: _Operand) -> str:
        return writer.node(operator, *(writer.cast(operand, result.dtype) for operand in operands))

    return write


def _scaled(operator: str) -> Operator:
    def write(writer: GraphWriter, result: Tensor, left: _Operand, right: _Operand, alpha: float = 1) -> str:
        term = writer.cast(right, result.dtype)
        if alpha != 1:
            term = writer.node("Mul", term, writer.cast(alpha, result.dtype))
        return writer.node(operator, writer.cast(left, result.dtype), term)

    return write


def _comparison(operator: str, negated: bool = False) -> Operator:
    def write(writer: GraphWriter, result: Tensor, left: Value, right: _Operand) -> str:
        dtype = left.traced.dtype
        if isinstance(right, Value | float):
            dtype = torch.promote_types(dtype, right.traced.dtype if isinstance(right, Value) else torch.float32)
        holds = writer.node(operator, writer.cast(left, dtype), writer.cast(right, dtype))
        return writer.node("Not", holds) if negated else holds

    return write


def _reduction(operator: str) -> Operator:
    def write(
        writer: GraphWriter, result: Tensor, values: Value, dims: Sequence[int] | None = None, keepdim: bool = False
    ) -> str:
        axes = writer.constant(list(dims or range(values.traced.ndim)))
        return writer.node(operator, writer.cast(values, result.dtype), axes, keepdims=int(keepdim))

    return write


def _vector_norm(writer: GraphWriter, result: Tensor, values: Value, order: float = 2, *rest: Any) -> str:
    return str(_reduction({1: "ReduceL1", 2: "ReduceL2"}[int(order)])(writer, result, values, *rest))


def _copy(writer: GraphWriter, result: Tensor, values: Value, **_: Any) -> str:
    return writer.cast(values, result.dtype)


def _reshape(writer: GraphWriter, result: Tensor, values: Value, *_: Any) -> str:
    return writer.node("Reshape", values.name, writer.sizes(result.shape))


def _expand(writer: GraphWriter, result: Tensor, values: _Operand, *_: Any, **__: Any) -> str:
    return writer.node("Expand", writer.cast(values, result.dtype), writer.sizes(result.shape))


def _full(writer: GraphWriter, result: Tensor, like: object, value: float, **_: Any) -> str:
    return _expand(writer, result, value)


def _arange(writer: GraphWriter, result: Tensor, *bounds: Size, **_: Any) -> str:
    start, end, step = (0, bounds[0], 1) if len(bounds) == 1 else (*bounds, 1)[:3]
    return writer.node("Range", *(writer.cast(bound, result.dtype) for bound in (start, end, step)))


def _permute(writer: GraphWriter, result: Tensor, values: Value, dims: Sequence[int]) -> str:
    return writer.node("Transpose", values.name, perm=[dim % result.ndim for dim in dims])


def _slice(
    writer: GraphWriter,
    result: Tensor,
    values: Value,
    dim: int = 0,
    start: Size | None = None,
    end: Size | None = None,
    step: int = 1,
) -> str:
    bounds = (0 if start is None else start, _LAST if end is None else end, dim, step)
    return writer.node("Slice", values.name, *(writer.sizes([bound]) for bound in bounds))


def _slice_backward(
    writer: GraphWriter, result: Tensor, values: Value, sizes: object, dim: int, start: int, end: object, step: int
) -> str:
    if step != 1:
        raise NotImplementedError("a slice with a step")
    before = start if start >= 0 else result.shape[dim] + start
    padding = writer.sizes([before, result.shape[dim] - before - values.traced.shape[dim]])
    return writer.node("Pad", values.name, padding, "", writer.constant([dim]))


def _split(writer: GraphWriter, results: Sequence[Tensor], values: Value, sizes: object, dim: int = 0) -> list[str]:
    bounds = pairwise(accumulate((result.shape[dim] for result in results), initial=0))
    return [_slice(writer, result, values, dim, *bound) for result, bound in zip(results, bounds, strict=True)]


def _concatenate(writer: GraphWriter, result: Tensor, parts: Sequence[Value], dim: int = 0) -> str:
    return writer.node("Concat", *(writer.cast(part, result.dtype) for part in parts), axis=dim)


def _select(writer: GraphWriter, result: Tensor, values: Value, dim: int, index: Value | Size) -> str:
    return writer.node("Gather", values.name, writer.cast(index, torch.int64), axis=dim)


def _embedding(writer: GraphWriter, result: Tensor, table: Value, ids: Value, *_: Any) -> str:
    return _select(writer, result, table, 0, ids)


def _gather(writer: GraphWriter, result: Tensor, values: Value, dim: int, index: Value) -> str:
    return writer.node("GatherElements", values.name, index.name, axis=dim)


def _index(writer: GraphWriter, result: Tensor, values: Value, indices: Sequence[Value]) -> str:
    """By integers, for the first dimensions."""
    shape = writer.sizes(result.shape[: max(index.traced.ndim for index in indices)])
    last = writer.constant([-1])
    columns = [writer.node("Unsqueeze", writer.node("Expand", index.name, shape), last) for index in indices]
    return writer.node("GatherND", values.name, writer.node("Concat", *columns, axis=-1))


def _where(writer: GraphWriter, result: Tensor, condition: Value, chosen: _Operand, other: _Operand) -> str:
    return writer.node("Where", condition.name, writer.cast(chosen, result.dtype), writer.cast(other, result.dtype))


def _clamp(writer: GraphWriter, result: Tensor, values: Value, *bounds: _Operand | None) -> str:
    limits = ["" if bound is None else writer.cast(bound, result.dtype) for bound in bounds]
    return writer.node("Clip", writer.cast(values, result.dtype), *limits)


def _addmm(writer: GraphWriter, result: Tensor, bias: Value, left: Value, right: Value) -> str:
    return writer.node("Add", bias.name, writer.node("MatMul", left.name, right.name))


def _rsqrt(writer: GraphWriter, result: Tensor, values: Value) -> str:
    return writer.node("Reciprocal", writer.node("Sqrt", values.name))


def _gelu(writer: GraphWriter, result: Tensor, values: Value, approximate: str = "none") -> str:
    def times(name: str, factor: float) -> str:
        return writer.node("Mul", name, writer.cast(factor, result.dtype))

    if approximate == "tanh":
        cube = writer.node("Mul", values.name, writer.node("Mul", values.name, values.name))
        inner = writer.node("Add", values.name, times(cube, 0.044715))
        curve = writer.node("Tanh", times(inner, math.sqrt(2 / math.pi)))
    else:
        curve = writer.node("Erf", times(values.name, math.sqrt(0.5)))
    return writer.node("Mul", times(values.name, 0.5), writer.node("Add", curve, writer.cast(1.0, result.dtype)))


def _softmax(writer: GraphWriter, result: Tensor, values: Value, dim: int, half_to_float: bool) -> str:
    return writer.node("Softmax", values.name, axis=dim)


def _cumsum(writer: GraphWriter, result: Tensor, values: Value, dim: int, **_: Any) -> str:
    return writer.node("CumSum", writer.cast(values, result.dtype), writer.constant(dim))


_SAME_NAMES = ("abs", "cos", "div", "erf", "exp", "log", "mul", "neg", "pow", "relu", "sigmoid", "sin", "sqrt", "tanh")

OPERATORS: dict[str, Operator] = {
    **{name: _plain(name.capitalize()) for name in (*_SAME_NAMES, "reciprocal")},
    **dict.fromkeys(("mm", "bmm", "mv"), _plain("MatMul")),
    **dict.fromkeys(("alias", "clone", "detach", "lift_fresh_copy", "_to_copy"), _copy),
    **dict.fromkeys(("view", "_unsafe_view", "squeeze", "unsqueeze"), _reshape),
    **dict.fromkeys(("expand", "scalar_tensor"), _expand),
    **dict.fromkeys(("full", "full_like"), _full),
    **dict.fromkeys(("split", "split_with_sizes"), _split),
    **dict.fromkeys(("select", "index_select"), _select),
    **dict.fromkeys(("bitwise_and", "logical_and"), _plain("And")),
    **dict.fromkeys(("bitwise_or", "logical_or"), _plain("Or")),
    **dict.fromkeys(("bitwise_not", "logical_not"), _plain("Not")),
    "minimum": _plain("Min"),
    "maximum": _plain("Max"),
    "add": _scaled("Add"),
    "sub": _scaled("Sub"),
    "eq": _comparison("Equal"),
    "ne": _comparison("Equal", negated=True),
    "lt": _comparison("Less"),
    "le": _comparison("LessOrEqual"),
    "gt": _comparison("Greater"),
    "ge": _comparison("GreaterOrEqual"),
    "sum": _reduction("ReduceSum"),
    "mean": _reduction("ReduceMean"),
    "amax": _reduction("ReduceMax"),
    "linalg_vector_norm": _vector_norm,
    "arange": _arange,
    "permute": _permute,
    "slice": _slice,
    "slice_backward": _slice_backward,
    "cat": _concatenate,
    "embedding": _embedding,
    "gather": _gather,
    "index": _index,
    "where": _where,
    "clamp": _clamp,
    "addmm": _addmm,
    "rsqrt": _rsqrt,
    "gelu": _gelu,
    "_softmax": _softmax,
    "cumsum": _cumsum,
}


def operator_name(overload: Any) -> str:
    """A trace reads on from the result of an operator that works in place, so that one counts as the plain one."""
    return str(overload.__name__.partition(".")[0].removesuffix("_"))
