"""An LSTM layer that trains on a CPU, a token at a time.

In bf16 the fused kernel trains at a fraction of the machine's rate on a classifier's small batches. Here only
the recurrent product is made at each token, with weights that are packed once. The inputs' part and every weight's
gradient are each one large product.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from branchfit.nn.kernels.bf16 import has_bf16, packed_product

# Outside these bounds, or in fp32, the fused kernel is as fast.
_FEWEST_WEIGHTS, _MOST_ROWS = 2_000_000, 48
_through_sigmoid, _through_tanh = torch.ops.aten.sigmoid_backward.default, torch.ops.aten.tanh_backward.default


def gains_by_stepping(weights: list[Tensor], rows: int) -> bool:
    first = weights[0]
    native = first.is_cpu and first.dtype == torch.bfloat16 and has_bf16()
    return native and rows <= _MOST_ROWS and sum(weight.numel() for weight in weights) >= _FEWEST_WEIGHTS


def stepped_lstm(inputs: Tensor, hidden: Tensor, cell: Tensor, weights: list[Tensor]) -> tuple[Tensor, Tensor, Tensor]:
    """As `torch.lstm`: outputs [batch, tokens, width], and the last states [1, batch, width]."""
    weight_ih, weight_hh, bias_ih, bias_hh = weights
    gates = functional.linear(inputs.transpose(0, 1).contiguous(), weight_ih, bias_ih + bias_hh)
    outputs, last_cell = _Recurrence.apply(gates, hidden, cell, weight_hh)
    return outputs.transpose(0, 1), outputs[-1:], last_cell[None]


class _Recurrence(torch.autograd.Function):
    """Tensors have tokens first. The products are in the weights' precision, and the rest is in fp32."""

    @staticmethod
    def forward(ctx: Any, given: Tensor, hidden: Tensor, cell: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
        tokens, (rows, width) = len(given), hidden.shape
        gates, hiddens = torch.empty_like(given), given.new_empty(tokens + 1, rows, width)
        cells = torch.empty_like(hiddens, dtype=torch.float32)
        hiddens[0], cells[0] = hidden, cell
        recur = packed_product(weight, rows)
        for at in range(tokens):
            own = given[at].float() + recur(hiddens[at])
            # tanh(x) = 2·sigmoid(2x) − 1, so one call serves all four gates.
            input_gate, forget_gate, candidate, output_gate = own.chunk(4, 1)
            candidate *= 2
            own.sigmoid_()
            candidate.mul_(2).sub_(1)
            torch.addcmul(input_gate * candidate, forget_gate, cells[at], out=cells[at + 1])
            gates[at], hiddens[at + 1] = own, output_gate * cells[at + 1].tanh()
        ctx.save_for_backward(gates, hiddens, cells, weight)
        return hiddens[1:].clone(), cells[-1].to(given.dtype, copy=True)

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        gates, hiddens, cells, weight = ctx.saved_tensors
        grad_outputs, grad_cell = upstream[0], upstream[1].float()
        grad_gates, grad_hidden = torch.empty_like(gates), torch.zeros_like(hiddens[0])
        recur = packed_product(weight.T, len(grad_hidden))
        for at in reversed(range(len(gates))):
            own, squashed = gates[at].float(), cells[at + 1].tanh()
            input_gate, forget_gate, candidate, output_gate = own.chunk(4, 1)
            grad_output = grad_outputs[at].float() + grad_hidden
            grad_cell = grad_cell + _through_tanh(grad_output * output_gate, squashed)
            parts = [
                _through_sigmoid(grad_cell * candidate, input_gate),
                _through_sigmoid(grad_cell * cells[at], forget_gate),
                _through_tanh(grad_cell * input_gate, candidate),
                _through_sigmoid(grad_output * squashed, output_gate),
            ]
            grad_gates[at] = torch.cat(parts, 1)
            grad_hidden, grad_cell = recur(grad_gates[at]), grad_cell * forget_gate
        grad_weight = grad_gates.flatten(0, 1).T @ hiddens[:-1].flatten(0, 1) if ctx.needs_input_grad[3] else None
        return grad_gates, grad_hidden, grad_cell.to(gates.dtype), grad_weight
