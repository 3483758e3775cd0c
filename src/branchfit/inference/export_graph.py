"""An AWD-LSTM classifier as a module to trace, with ONNX's own LSTM in place of the loop over windows."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from branchfit.nn.directions import backward_order
from branchfit.nn.encoders.base import OneWay
from branchfit.nn.kernels.int8.lstm import onnx_gates
from branchfit.nn.lstm import LstmLayer
from branchfit.store.head import SavedHead

_OPEN_GATE = 30.0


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
                read.append(states.gather(1, order[..., None].expand_as(states)) if self.backward else states)
        return read


class OnnxClassifier(nn.Module):
    def __init__(self, stacks: list[OneWay], head: SavedHead) -> None:
        super().__init__()
        self.stacks = nn.ModuleList(OnnxStack(part, *head.readout.selection[:2]) for part in stacks)
        self.readout, self.task = head.readout, head.description.task
        [prediction] = self.task.predictions(torch.zeros(1, len(self.task.labels)))
        self.outputs = ["logits", "probabilities"] if "probabilities" in prediction else ["logits"]

    def forward(self, ids: Tensor, mask: Tensor) -> list[Tensor]:
        layers = [torch.cat(sides, -1) for sides in zip(*(stack(ids, mask) for stack in self.stacks), strict=True)]
        logits = self.readout.classify(self.readout.pool(layers, mask).vector)
        if "probabilities" in self.outputs:
            return [logits, self.task.probabilities(logits)]
        if not self.task.offset:
            return [logits]
        return [logits.double() + torch.tensor(self.task.offset, dtype=torch.float64)]
