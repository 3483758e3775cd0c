"""How texts from many requests share the encoder.

The few texts that wait at one moment differ widely in length, so a batch of whole texts is either small
or mostly padding. An AWD-LSTM need not wait for whole texts: its batch is formed anew for each window of
tokens. A short text leaves when it ends, and a new one takes its place beside those still being read.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence

from branchfit.data.batches import TOKEN_BUDGET
from branchfit.inference.model import Model
from branchfit.nn.directions import backward_positions
from branchfit.nn.dropout import Dropouts
from branchfit.nn.encoders.base import LayerKey, LayerSelection, OneWay
from branchfit.nn.encoders.compiled import CompiledEncoder, Reading
from branchfit.nn.lstm import State, run_window
from branchfit.runtime.batches import packed_batches
from branchfit.serving.engine.explainer import Explainer
from branchfit.serving.engine.jobs import Text
from branchfit.text.tokenizer import Ids

# Few sizes, since oneDNN builds a kernel for each shape.
_WINDOWS = (256, 128, 64, 48, 32, 24, 16)
# Each call packs the weights anew, which takes about as long as reading this many tokens.
_TOKENS_A_CALL_COSTS = 64
# A step is what a newcomer may have to wait for. These many tokens still keep the device busy.
_CPU_STEP, _GPU_STEP = 2048, 32768


class Reader(ABC):
    def __init__(self, model: Model) -> None:
        self._model, self.widths, self.sharing_cores = model, model.encoder.widths, model.sharing_cores
        self.explainer = Explainer(model)
        self.step_tokens = _CPU_STEP if model.compute.device.type == "cpu" else _GPU_STEP

    @abstractmethod
    def advance(self, texts: Sequence[Text]) -> Iterable[Text]:
        """Read about `step_tokens` more into the texts' states, the first's for sure. Gives each that ends."""


def reader_for(model: Model) -> Reader:
    stacks = model.encoder.one_way_stacks()
    return WindowReader(model, stacks) if stacks else WholeReader(model)


def leading(texts: Sequence[Text], tokens: int) -> list[Text]:
    """The first text, and those after it that still fit in `tokens`."""
    batches = packed_batches(list(map(len, texts)), tokens)
    return [texts[at] for at in batches[0]] if batches else []


class WholeReader(Reader):
    """Reads the first text and those most like it in length, or one more part of a text too long for a step."""

    def __init__(self, model: Model) -> None:
        super().__init__(model)
        if model.encoder.lstm_inputs():
            # An LSTM is slow on few rows, however long they are.
            self.step_tokens = max(self.step_tokens, TOKEN_BUDGET)
        self._parts: WeakKeyDictionary[Text, Iterator[bool]] = WeakKeyDictionary()

    def advance(self, texts: Sequence[Text]) -> Iterable[Text]:
        first = texts[0]
        if len(first) > self.step_tokens:
            parts = self._parts.setdefault(first, self._in_parts(first.ids, first.sharing.keys, first.states))
            with self._model.compute.autocast():
                return [first] if next(parts) else []
        if isinstance(encoder := self._model.encoder, CompiledEncoder):
            fitting = [text for text in texts if len(text) <= self.step_tokens]
            return self._read_packed(encoder, leading(fitting, self.step_tokens))
        # A text goes only through the adapters that its own job asked for.
        alike = [text for text in texts if text.sharing.adapters == first.sharing.adapters]
        group = leading(sorted(alike, key=lambda text: abs(len(text) - len(first))), self.step_tokens)
        heads = (head for sharing in {text.sharing for text in group} for head in sharing.heads.values())
        states = self._model.states([text.ids for text in group], heads, most_padding=256)
        for positions, batch in states.batches(range(len(group))):
            for position, layers in zip(positions, batch.unpadded(), strict=True):
                group[position].states = layers
        return group

    def _read_packed(self, encoder: CompiledEncoder, texts: list[Text]) -> Iterator[Text]:
        """Any texts can go together, whatever their lengths and adapters."""
        wanted = [(text, adapter) for text in texts for adapter in text.sharing.adapters]
        layers = sorted({key.layer for text in texts for key in text.sharing.keys})
        if len(wanted) > len(texts):
            depths = (LayerSelection(tuple(layers), adapter=adapter).shared_depth for _, adapter in wanted)
            encoder = encoder.sharing_lower_layers(min(depths))
        for place, own in encoder.read([Reading(text.ids, adapter) for text, adapter in wanted], layers):
            text, adapter = wanted[place]
            keys = (key for key in text.sharing.keys if key.adapter is adapter)
            text.states |= {key: own[layers.index(key.layer)].to(self._model.compute.dtype) for key in keys}
            if len(text.states) == len(text.sharing.keys):
                yield text

    def _in_parts(self, ids: Ids, keys: set[LayerKey], states: dict[LayerKey, Tensor]) -> Iterator[bool]:
        """Fills in `states`, and says after each part whether they are whole."""
        device, dtype = self._model.compute.device, self._model.compute.dtype
        states |= {key: torch.empty(len(ids), self.widths[key.layer], device=device, dtype=dtype) for key in keys}
        ways = {key[1:] for key in keys}
        for number, way in enumerate(ways, 1):
            selection, read = LayerSelection(tuple(sorted(key.layer for key in keys if key[1:] == way)), *way), 0
            for layers in self._model.encoder.parts(torch.from_numpy(ids).to(device).long(), selection):
                start, read = read, read + layers[0].shape[1]
                for key, layer in zip(selection.keys, layers, strict=True):
                    states[key][start:read] = layer[0]
                yield number == len(ways) and read == len(ids)


@dataclass
class _Progress:
    """Its lists have an item for each stack."""

    orders: list[Tensor]
    """The tokens' positions, in the order that they are read."""
    ids: list[Tensor]
    carried: list[State]
    read: int = 0


class WindowReader(Reader):
    def __init__(self, model: Model, stacks: list[OneWay]) -> None:
        super().__init__(model)
        self._compute, self._stacks = model.compute, stacks
        levels = zip(*(part.stack.layers for part in stacks), strict=True)
        self._widths = [[layer.width for layer in level] for level in levels]  # [layer][stack]
        with self._compute.autocast():
            self._draws = [part.stack.draw(1, Dropouts()) for part in stacks]
        self._progress: WeakKeyDictionary[Text, _Progress] = WeakKeyDictionary()

    def advance(self, texts: Sequence[Text]) -> list[Text]:
        rows = [self._progress.get(text) or self._begin(text) for text in texts]
        window = _best_window([len(text) - row.read for text, row in zip(texts, rows, strict=True)], self.step_tokens)
        keys = {key for text in texts for key in text.states}
        depth = max(key.layer for key in keys) + 1
        for side, (part, draws) in enumerate(zip(self._stacks, self._draws, strict=True)):
            ids = pad_sequence([row.ids[side][row.read : row.read + window] for row in rows], batch_first=True)
            inputs = functional.embedding(ids, part.embedding)
            state = [torch.stack([row.carried[side][at] for row in rows]) for at in range(2 * depth)]
            outputs = {}
            for cells in {key.cells for key in keys}:
                outputs[cells], carried = run_window(inputs, state, draws[:depth], cells)
            for number, (text, row) in enumerate(zip(texts, rows, strict=True)):
                row.carried[side][: 2 * depth] = [values[number] for values in carried]
                places = row.orders[side][row.read : row.read + window]
                for (layer, cells, _), states in text.states.items():
                    own = states.split(self._widths[layer], 1)[side]
                    own.index_copy_(0, places, outputs[cells][layer][number, : len(places)].to(own.dtype))
        for row in rows:
            row.read += window
        return [text for text, row in zip(texts, rows, strict=True) if row.read >= len(text)]

    def _begin(self, text: Text) -> _Progress:
        device, dtype = self._compute.device, self._compute.dtype
        for key in text.sharing.keys:
            text.states[key] = torch.empty(len(text), sum(self._widths[key.layer]), device=device, dtype=dtype)
        ids = torch.from_numpy(text.ids.astype(np.int64)).to(device)
        forward = torch.arange(len(text), device=device)
        orders = [backward_positions(forward, len(text)) if part.backward else forward for part in self._stacks]
        carried = [[values[0] for values in part.stack.initial_state(1)] for part in self._stacks]
        progress = self._progress[text] = _Progress(orders, [ids[order] for order in orders], carried)
        return progress


def _best_window(left: list[int], step_tokens: int) -> int:
    """The one that reads the most real tokens for its cost, padding included."""

    def worth(window: int) -> float:
        return sum(min(tokens, window) for tokens in left) / (_TOKENS_A_CALL_COSTS + window * len(left))

    windows = {min(window, max(left)) for window in _WINDOWS}
    return max([window for window in windows if window * len(left) <= step_tokens] or [min(windows)], key=worth)
