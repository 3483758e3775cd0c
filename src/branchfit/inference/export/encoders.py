"""Each kind of encoder as a module to trace, from ids and a mask to the layers that a head reads."""

import copy
from dataclasses import asdict

import onnx
import torch
from torch import Tensor, nn
from torch.nn import functional

from branchfit.nn.encoders.base import LayerSelection
from branchfit.nn.encoders.hub import HubEncoder
from branchfit.nn.encoders.recurrent import RecurrentEncoder
from branchfit.nn.kernels.int8 import onnx_gates
from branchfit.nn.lstm import Draw, LstmLayer, LstmStack

_OPEN_GATE = 30.0


class OnnxEncoder(nn.Module):
    window: dict[str, int] | None = None
    """How a long text is cut, if the graph takes a limited number of tokens."""

    def completed(self, traced: onnx.ModelProto) -> onnx.ModelProto:
        """With any part that the trace had only a placeholder for."""
        return traced


class OnnxLstm(nn.Module):
    """ONNX gives only the last cell state. To get them all, each unit has a twin whose output gate stands open."""

    def __init__(self, layer: LstmLayer, cells: bool) -> None:
        super().__init__()
        self.width, self.cells = layer.width, cells
        inputs, recurrent, bias = (
            onnx_gates(weight.detach()) for weight in (layer.weight_ih, layer.weight_hh, layer.bias_ih + layer.bias_hh)
        )
        if cells:
            inputs, recurrent, bias = (torch.cat([weight, weight], 1) for weight in (inputs, recurrent, bias))
            inputs[1, self.width :], recurrent[1, self.width :], bias[1, self.width :] = 0, 0, _OPEN_GATE
            recurrent = functional.pad(recurrent, (0, self.width))  # No unit listens to a twin.
        self.inputs = nn.Buffer(inputs.flatten(0, 1)[None])
        self.recurrent = nn.Buffer(recurrent.flatten(0, 1)[None])
        self.bias = nn.Buffer(torch.cat([bias, torch.zeros_like(bias)]).flatten()[None])

    def forward(self, inputs: Tensor) -> tuple[Tensor, Tensor]:
        """The outputs and the states to read, each [tokens, batch, width]."""
        units = self.recurrent.shape[-1]
        states = torch.onnx.ops.symbolic(
            "LSTM",
            (inputs, self.inputs, self.recurrent, self.bias),
            {"hidden_size": units},
            dtype=inputs.dtype,
            shape=(inputs.shape[0], 1, inputs.shape[1], units),
        ).squeeze(1)
        return (states[..., : self.width], states[..., self.width :]) if self.cells else (states, states)


class OnnxRecurrent(OnnxEncoder):
    """The encoder's own code, with ONNX's operator in the place of its reading in windows."""

    def __init__(self, encoder: RecurrentEncoder, selection: LayerSelection) -> None:
        super().__init__()
        self.encoder, self.selection = copy.copy(encoder), selection
        self.encoder.read = self._read  # type: ignore[assignment, method-assign]
        selected = {weight for layer in selection.layers for weight in encoder.layer_groups()[layer + 1]}
        self._layers = [layer for stack, _ in encoder.lstm_inputs() for layer in stack.layers]
        self.lstms = nn.ModuleList(
            OnnxLstm(layer, selection.cells and layer.weight_hh in selected) for layer in self._layers
        )

    def forward(self, ids: Tensor, mask: Tensor) -> list[Tensor]:
        return self.encoder.forward(ids, mask, self.selection)

    def _read(
        self, stack: LstmStack, inputs: Tensor, mask: Tensor, draws: list[Draw], selection: LayerSelection, _: object
    ) -> list[Tensor]:
        inputs, states = inputs.transpose(0, 1), []
        for layer in stack.layers[: len(draws)]:
            inputs, cells = self.lstms[self._layers.index(layer)](inputs)
            states.append(cells if selection.cells else inputs)
        return [states[layer].transpose(0, 1) for layer in selection.layers]


class OnnxTransformer(OnnxEncoder):
    def __init__(self, encoder: HubEncoder, selection: LayerSelection) -> None:
        super().__init__()
        # The adapter is named apart, so that its weights count as the module's.
        self.encoder, self.selection, self.adapter = encoder, selection, selection.adapter
        self.window = asdict(encoder.windowing)

    def forward(self, ids: Tensor, mask: Tensor) -> list[Tensor]:
        return self.encoder.read_windows(ids, mask, self.selection)
