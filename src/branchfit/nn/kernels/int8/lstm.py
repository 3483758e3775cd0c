"""An LSTM layer on ONNX Runtime's 8-bit kernel.

That kernel scales its inputs by their range over the whole batch, which would tie a text's result to
its neighbours. So the range is pinned: the inputs and the hidden state each get two more features, which
nothing listens to, and which stand at the ends of the range that the others cannot leave.
"""

import torch
from torch import Tensor
from torch.nn import functional

from branchfit.nn.kernels.int8.operator import Operator
from branchfit.nn.kernels.int8.weights import quantised

_PINS = torch.tensor([1.0, -1.0])
_SATURATED = 30.0


class Int8Lstm:
    def __init__(self, weight_ih: Tensor, weight_hh: Tensor, bias: Tensor, bounds: Tensor) -> None:
        """`bounds` holds the largest magnitude that each input can have."""
        self._width, self._shrink = weight_hh.shape[1], 1 / bounds
        biases = _by_gate(bias[:, None])
        biases[:3, self._width :] = _SATURATED
        biases[3, self._width :, 0] = _SATURATED * _PINS
        (inputs, input_scales), (recurrent, recurrent_scales) = (
            quantised(functional.pad(_by_gate(weight), (0, len(_PINS))).flatten(0, 1))
            for weight in (weight_ih * bounds, weight_hh)
        )
        zeros = torch.zeros(1, len(input_scales), dtype=torch.int8)
        self._kernel = Operator(
            "DynamicQuantizeLSTM",
            {
                "X": None,
                "W": inputs.T[None],
                "R": recurrent.T[None],
                "B": torch.cat([biases, torch.zeros_like(biases)]).view(1, -1),
                "_lengths": None,
                "hidden": None,
                "cell": None,
                "_peepholes": None,
                "W_scale": input_scales[None],
                "W_zero": zeros,
                "R_scale": recurrent_scales[None],
                "R_zero": zeros,
            },
            ["Y", "last_hidden", "last_cell"],
            hidden_size=self._width + len(_PINS),
        )

    def __call__(self, inputs: Tensor, hidden: Tensor, cell: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """As `torch.lstm`: outputs [batch, tokens, width], and the last states [1, batch, width]."""
        outputs, last_hidden, last_cell = (
            values[..., : self._width]
            for values in self._kernel(
                _pinned(inputs.transpose(0, 1) * self._shrink, _PINS),
                _pinned(hidden[None], _PINS),
                _pinned(cell[None], _SATURATED * _PINS),
            )
        )
        return outputs[:, 0].transpose(0, 1), last_hidden, last_cell


def onnx_gates(weight: Tensor) -> Tensor:
    """[gate, unit, ...]. Torch orders the gates input, forget, candidate, output; ONNX puts output second."""
    return torch.unflatten(weight, 0, (4, -1))[[0, 3, 1, 2]]


def _by_gate(weight: Tensor) -> Tensor:
    """[gate, unit, inputs], with zeros for the pins' units."""
    return functional.pad(onnx_gates(weight), (0, 0, 0, len(_PINS)))


def _pinned(values: Tensor, pins: Tensor) -> Tensor:
    return torch.cat([values, pins.expand(*values.shape[:-1], -1)], -1)
