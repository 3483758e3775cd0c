"""Weights in 8 bits, and an LSTM layer on ONNX Runtime's 8-bit kernel.

That kernel scales its inputs by their range over the whole batch, which would tie a text's result to
its neighbours. So the range is pinned: the inputs and the hidden state each get two more features, which
nothing listens to, and which stand at the ends of the range that the others cannot leave.

OpenVINO is no alternative: it leaves an LSTM in floats, and took 1.5 to 2.3 times as long on a full-size layer.
"""

import torch
from torch import Tensor
from torch.nn import functional

from branchfit.nn.kernels.operator import operator_session

_PINS = torch.tensor([1.0, -1.0])
_SATURATED = 30.0


def quantised(weight: Tensor) -> tuple[Tensor, Tensor]:
    """Integers [outputs, inputs] and scales [outputs].

    A CPU without VNNI adds each two neighbouring products in 16 bits. With inputs up to 255, that
    saturates unless the two weights sum to 128 or less. The usual cure of 7 bits rounds more coarsely.
    """
    even = functional.pad(weight, (0, weight.shape[1] % 2))
    pairs = (even[:, ::2] + even[:, 1::2]).abs_().amax(1)
    scales = torch.maximum(pairs, weight.abs().amax(1)).clamp(min=1e-20) / 127
    return (weight / scales[:, None]).round_().to(torch.int8), scales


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
        self._session = operator_session(
            "DynamicQuantizeLSTM",
            {
                "X": None,
                "W": inputs.T[None],
                "R": recurrent.T[None],
                "B": torch.cat([biases, torch.zeros_like(biases)]).view(1, -1),
                "lengths": None,
                "hidden": None,
                "cell": None,
                "peepholes": None,
                "W_scale": input_scales[None],
                "W_zero": zeros,
                "R_scale": recurrent_scales[None],
                "R_zero": zeros,
            },
            given=["X", "hidden", "cell"],
            outputs=["Y", "last_hidden", "last_cell"],
            hidden_size=self._width + len(_PINS),
        )

    def __call__(self, inputs: Tensor, hidden: Tensor, cell: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """As `torch.lstm`: outputs [batch, tokens, width], and the last states [1, batch, width]."""
        feed = {
            "X": _pinned(inputs.transpose(0, 1) * self._shrink, _PINS).numpy(),
            "hidden": _pinned(hidden[None], _PINS).numpy(),
            "cell": _pinned(cell[None], _SATURATED * _PINS).numpy(),
        }
        results = self._session.run(None, feed)
        outputs, last_hidden, last_cell = (torch.from_numpy(values[..., : self._width]) for values in results)
        return outputs[:, 0].transpose(0, 1), last_hidden, last_cell


def onnx_gates(weight: Tensor) -> Tensor:
    """[gate, unit, ...]. Torch orders the gates input, forget, candidate, output; ONNX puts output second."""
    return torch.unflatten(weight, 0, (4, -1))[[0, 3, 1, 2]]


def _by_gate(weight: Tensor) -> Tensor:
    """[gate, unit, inputs], with zeros for the pins' units."""
    return functional.pad(onnx_gates(weight), (0, 0, 0, len(_PINS)))


def _pinned(values: Tensor, pins: Tensor) -> Tensor:
    return torch.cat([values, pins.expand(*values.shape[:-1], -1)], -1)
