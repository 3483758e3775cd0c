"""Stacked LSTMs with weight dropout, on the fused kernel.

The dropped matrix is a temporary handed to `torch.lstm`, never an attribute, so the modules copy,
save and move between devices like any other.
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from branchfit.nn.autocast import no_autocast
from branchfit.nn.dropout import Dropouts, keep_mask, masked
from branchfit.nn.kernels.int8 import Int8Lstm
from branchfit.nn.kernels.lstm_steps import gains_by_stepping, stepped_lstm

State = list[Tensor]
"""The hidden and the cell state of each layer in turn, each [batch, width]."""


class LstmLayer(nn.Module):
    int8: Int8Lstm | None = None

    def __init__(self, inputs: int, width: int) -> None:
        super().__init__()
        self.width = width
        bound = width**-0.5
        self.weight_ih = nn.Parameter(torch.empty(4 * width, inputs).uniform_(-bound, bound))
        self.weight_hh = nn.Parameter(torch.empty(4 * width, width).uniform_(-bound, bound))
        self.bias_ih = nn.Parameter(torch.empty(4 * width).uniform_(-bound, bound))
        self.bias_hh = nn.Parameter(torch.empty(4 * width).uniform_(-bound, bound))

    def kernel_weights(self, dropout: float, dtype: torch.dtype) -> list[Tensor]:
        recurrent = masked(self.weight_hh, keep_mask(self.weight_hh.shape, dropout, self.weight_hh.device))
        weights = [weight.to(dtype) for weight in (self.weight_ih, recurrent, self.bias_ih, self.bias_hh)]
        if not recurrent.is_cuda:
            return weights
        # cuDNN wants the four in one buffer, and otherwise warns and copies them for each call.
        parts = torch.cat([weight.flatten() for weight in weights]).split([weight.numel() for weight in weights])
        return [part.view_as(weight) for part, weight in zip(parts, weights, strict=True)]


class Draw(NamedTuple):
    """One layer's weights and input mask, fixed for all windows of a forward call."""

    weights: list[Tensor]
    input_mask: Tensor | None
    int8: Int8Lstm | None


class LstmStack(nn.ModuleList):
    def __init__(self, widths: Sequence[int]) -> None:
        """`widths` starts with the input's."""
        super().__init__(LstmLayer(inputs, width) for inputs, width in pairwise(widths))

    @property
    def layers(self) -> list[LstmLayer]:
        return [layer for layer in self if isinstance(layer, LstmLayer)]

    def initial_state(self, batch: int) -> State:
        return [layer.weight_hh.new_zeros(batch, layer.width) for layer in self.layers for _ in range(2)]

    def draw(self, batch: int, dropouts: Dropouts, depth: int | None = None) -> list[Draw]:
        """Draw the dropout masks of the lowest `depth` layers."""
        device = self.layers[0].weight_hh.device
        dtype = compute_dtype(device)
        return [
            Draw(
                layer.kernel_weights(dropouts.weight, dtype),
                keep_mask((batch, 1, layer.weight_ih.shape[1]), dropouts.hidden if index else dropouts.input, device),
                layer.int8,
            )
            for index, layer in enumerate(self.layers[:depth])
        ]


def run_window(inputs: Tensor, state: State, draws: list[Draw], cells: bool = False) -> tuple[list[Tensor], State]:
    """Each layer's outputs [batch, tokens, width], or the tanh of its cells, and the state after them."""
    results, carried = [], []
    # Autocast would make cuDNN use fp16 even where bf16 was asked for, so the casts are explicit.
    with no_autocast(inputs.device):
        for index, (weights, input_mask, int8) in enumerate(draws):
            dtype = weights[0].dtype
            inputs = masked(inputs, None if input_mask is None else input_mask[: len(inputs)]).to(dtype)
            hidden, cell = (part.to(dtype) for part in state[2 * index : 2 * index + 2])
            # With gradients on, the kernel keeps every gate for a backward pass, even in a frozen layer.
            learns = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in (inputs, *weights))
            if int8:
                outputs, last_hidden, last_cell = int8(inputs, hidden, cell)
            elif learns and gains_by_stepping(weights, len(inputs)):
                outputs, last_hidden, last_cell = stepped_lstm(inputs, hidden, cell, weights)
            else:
                with torch.set_grad_enabled(learns):
                    outputs, last_hidden, last_cell = torch.lstm(
                        inputs, (hidden[None], cell[None]), weights, True, 1, 0.0, learns, False, True
                    )
            results.append(_cell_states(inputs, outputs, hidden, cell, weights).tanh() if cells else outputs)
            carried += [last_hidden[0], last_cell[0]]
            inputs = outputs
    return results, carried


def _cell_states(inputs: Tensor, outputs: Tensor, hidden: Tensor, cell: Tensor, weights: list[Tensor]) -> Tensor:
    """The fused kernel keeps its cells to itself, but its outputs give every gate in two products."""
    weight_ih, weight_hh, bias_ih, bias_hh = weights
    previous = torch.cat([hidden[:, None], outputs[:, :-1]], 1)
    gates = functional.linear(inputs, weight_ih, bias_ih) + functional.linear(previous, weight_hh, bias_hh)
    input_gate, forget_gate, candidate, _ = gates.float().chunk(4, -1)
    cells = []
    for kept, added in zip(
        forget_gate.sigmoid().unbind(1), (input_gate.sigmoid() * candidate.tanh()).unbind(1), strict=True
    ):
        cell = torch.addcmul(added, kept, cell.float())
        cells.append(cell)
    return torch.stack(cells, 1).to(outputs.dtype)


def compute_dtype(device: torch.device) -> torch.dtype:
    return torch.get_autocast_dtype(device.type) if torch.is_autocast_enabled(device.type) else torch.float32
