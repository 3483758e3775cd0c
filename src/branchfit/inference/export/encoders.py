"""Each kind of encoder as a module to trace, from ids and a mask to the layers that a head reads."""

from collections.abc import Callable
from dataclasses import asdict
from typing import Any

import onnx
import torch
from torch import Tensor, nn
from torch.nn import functional

from branchfit.nn.directions import backward_order
from branchfit.nn.encoders.base import Encoder, LayerSelection, OneWay, side_by_side
from branchfit.nn.encoders.bilstm import BiLstm
from branchfit.nn.encoders.hub import HubEncoder
from branchfit.nn.kernels.int8.lstm import onnx_gates
from branchfit.nn.lstm import LstmLayer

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


class OnnxStack(nn.Module):
    def __init__(self, part: OneWay, layers: tuple[int, ...], cells: bool) -> None:
        super().__init__()
        self.embedding, self.backward, self.layers = part.embedding, part.backward, layers
        needed = enumerate(part.stack.layers[: max(layers) + 1])
        self.lstms = nn.ModuleList(OnnxLstm(layer, cells and index in layers) for index, layer in needed)

    def forward(self, ids: Tensor, mask: Tensor) -> list[Tensor]:
        order = backward_order(mask)
        inputs = functional.embedding((ids.gather(1, order) if self.backward else ids).T, self.embedding)
        read = []
        for index, lstm in enumerate(self.lstms):
            inputs, states = lstm(inputs)
            if index in self.layers:
                states = states.transpose(0, 1)
                read.append(_reordered(states, order) if self.backward else states)
        return read


class OnnxAwdLstm(OnnxEncoder):
    def __init__(self, encoder: Encoder, selection: LayerSelection) -> None:
        super().__init__()
        stacks = encoder.one_way_stacks()
        self.stacks = nn.ModuleList(OnnxStack(part, selection.layers, selection.cells) for part in stacks)

    def forward(self, ids: Tensor, mask: Tensor) -> list[Tensor]:
        return side_by_side([stack(ids, mask) for stack in self.stacks])


class OnnxBiLstm(OnnxEncoder):
    def __init__(self, encoder: BiLstm, selection: LayerSelection) -> None:
        super().__init__()
        self.embedding, self.layers = encoder.embedding, selection.layers
        levels = [
            [OnnxLstm(side.layers[0], selection.cells and index in self.layers) for side in sides]
            for index, sides in enumerate(encoder.sides[: max(self.layers) + 1])
        ]
        self.ahead, self.behind = map(nn.ModuleList, zip(*levels, strict=True))

    def forward(self, ids: Tensor, mask: Tensor) -> list[Tensor]:
        order = backward_order(mask, marker=False)
        inputs, read = functional.embedding(ids, self.embedding), []
        for index, (ahead, behind) in enumerate(zip(self.ahead, self.behind, strict=True)):
            results = zip(ahead(inputs.transpose(0, 1)), behind(_reordered(inputs, order).transpose(0, 1)), strict=True)
            inputs, states = (
                torch.cat([left.transpose(0, 1), _reordered(right.transpose(0, 1), order)], -1)
                for left, right in results
            )
            if index in self.layers:
                read.append(states)
        return read


class OnnxTransformer(OnnxEncoder):
    def __init__(self, encoder: HubEncoder, selection: LayerSelection) -> None:
        super().__init__()
        # The adapter is named apart, so that its weights count as the module's.
        self.encoder, self.selection, self.adapter = encoder, selection, selection.adapter
        self.window = asdict(encoder.windowing)

    def forward(self, ids: Tensor, mask: Tensor) -> list[Tensor]:
        return self.encoder.read_windows(ids, mask, self.selection)


def _reordered(states: Tensor, order: Tensor) -> Tensor:
    return states.gather(1, order[..., None].expand_as(states))


ONNX_ENCODERS: dict[str, Callable[[Any, LayerSelection], OnnxEncoder]] = {
    "awd_lstm": OnnxAwdLstm,
    "pair": OnnxAwdLstm,
    "bilstm": OnnxBiLstm,
    "hub": OnnxTransformer,
}
