"""A frozen hub transformer of the BERT family, run on a CPU by a compiled graph. It needs no `transformers`."""

import copy
import threading
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import chain, groupby
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from branchfit.nn.adapter import GAIN, Adapter
from branchfit.nn.encoders.base import PART_TOKENS, Encoder, LayerSelection
from branchfit.nn.encoders.hub import HubSpec
from branchfit.nn.encoders.lower_states import Ids, LowerStates, Values
from branchfit.nn.encoders.packing import first_position
from branchfit.nn.encoders.pooling import Pooling
from branchfit.nn.kernels.bert.graph import BertConfig
from branchfit.nn.kernels.session import Session, engine_threads
from branchfit.runtime.batches import packed_batches
from branchfit.runtime.windows import Window

TABLES = tuple(f"model.embeddings.{kind}_embeddings.weight" for kind in ("word", "position", "token_type"))
_POOLING = "pooling."
# In one call. More overflow a core's own cache, and share out less evenly among the cores.
_TOKENS_A_CORE = 160


class Reading(NamedTuple):
    """A document or one of its windows, and the adapter to read it through. That must not change afterwards."""

    ids: Ids
    adapter: Adapter | None

    @property
    def rank(self) -> int:
        return self.adapter.layout.rank if self.adapter else 0


def outer_weights(spec: HubSpec) -> list[str]:
    """The names of those that stay outside the graph."""
    return [*TABLES, *(Pooling(spec.pooling).state_dict(prefix=_POOLING) if spec.pooling else ())]


class CompiledEncoder(Encoder):
    spec: HubSpec
    frozen = True

    def __init__(self, spec: HubSpec, config: BertConfig, weights: Mapping[str, Tensor], model: bytes) -> None:
        """`weights` hold at least the `outer_weights`, and `model` is from `onnx_model`."""
        super().__init__()
        self.spec, self.windowing, self._config = spec, spec.windowing, config
        self._words, positions, types = (weights[name].float().numpy() for name in TABLES)
        self._positions = positions[first_position(config) :] + types[0]
        self.pooling = Pooling(spec.pooling) if spec.pooling else None
        if self.pooling:
            self.pooling.load_state_dict({name: weights[_POOLING + name] for name in self.pooling.state_dict()})
        self.graph = model
        self._on_all_cores, self._on_one_core = (Session(model, True, threads) for threads in (None, 1))
        self._places = {
            f"{layer}.attention.self.{name}": 2 * layer + place
            for layer in range(config.num_hidden_layers)
            for place, name in enumerate(("query", "value"))
        }
        self._no_adapters = self._stacked([])
        self._last_stacked: tuple[list[Adapter], dict[str, NDArray[Any]]] = [], self._no_adapters
        self._lower: LowerStates | None = None

    @property
    def widths(self) -> list[int]:
        return [self._config.hidden_size] * self._config.num_hidden_layers

    def layer_groups(self) -> list[list[nn.Parameter]]:
        return []

    def adapter_targets(self, selection: LayerSelection) -> dict[str, tuple[int, int]]:
        width = self._config.hidden_size
        return dict.fromkeys(list(self._places)[: 2 * (max(selection.layers) + 1)], (width, width))

    def sharing_lower_layers(self, depth: int) -> Self:
        sharing = copy.copy(self)
        sharing._lower = LowerStates(depth) if depth else None
        return sharing

    def forward(
        self, ids: Tensor, mask: Tensor, selection: LayerSelection, grad_tokens: int | None = None
    ) -> list[Tensor]:
        rows = zip(ids.numpy(), mask.numpy().sum(1).tolist(), strict=True)
        documents = [Reading(row[:length], selection.adapter) for row, length in rows]
        states = np.zeros((len(selection.layers), *ids.shape, self._config.hidden_size), np.float32)
        list(self._filled([states[:, row] for row in range(len(ids))], documents, selection.layers))
        return [torch.from_numpy(layer) for layer in states]

    def read(self, documents: Sequence[Reading], layers: Sequence[int]) -> Iterator[tuple[int, Tensor]]:
        """Each one's place and states [layers, tokens, width], as it ends. Those with different adapters share work."""
        states = [np.empty((len(layers), len(own.ids), self._config.hidden_size), np.float32) for own in documents]
        return ((row, torch.from_numpy(states[row])) for row in self._filled(states, documents, layers))

    def _filled(self, states: Sequence[Values], documents: Sequence[Reading], layers: Sequence[int]) -> Iterator[int]:
        """Gives each document's place once its states are whole."""
        windows = [window for row, own in enumerate(documents) for window in self.windowing.cut(row, len(own.ids))]
        windows.sort(key=lambda window: (documents[window.row].rank, -window.size))
        last = {window.row: window for window in windows}
        for window, kept in self._read_windows(windows, documents, layers):
            for whole, own in zip(states[window.row], kept, strict=True):
                whole[window.keep_from : window.keep_to] = own
            if window is last[window.row]:
                yield window.row

    def parts(self, ids: Tensor, selection: LayerSelection) -> Iterator[list[Tensor]]:
        windows, document = self.windowing.cut(0, len(ids)), Reading(ids.numpy(), selection.adapter)
        step = max(1, PART_TOKENS // self.windowing.length)
        for first in range(0, len(windows), step):
            found = dict(self._read_windows(windows[first : first + step], [document], selection.layers))
            yield [torch.from_numpy(np.concatenate(layer))[None] for layer in zip(*found.values(), strict=True)]

    def _read_windows(
        self, windows: Sequence[Window], documents: Sequence[Reading], layers: Sequence[int]
    ) -> Iterator[tuple[Window, list[Values]]]:
        """Each in turn, with the states of the tokens that take theirs from it. Later ones may be read meanwhile."""
        windowing = self.windowing

        def batches_for(cores: int) -> list[list[Window]]:
            batches = []
            # Padded to another's rank, an adapter's products would be summed in another order.
            for _, of_rank in groupby(windows, lambda window: documents[window.row].rank):
                alike = list(of_rank)
                lengths = [windowing.opening + window.size + windowing.closing for window in alike]
                batches += [[alike[at] for at in batch] for batch in packed_batches(lengths, cores * _TOKENS_A_CORE)]
            return batches

        batches, threads = batches_for(1), engine_threads()
        # Cores that each have a batch never wait for one another, which is worth a fifth. Python starts no
        # pool once its main thread has ended.
        apart = threads > 1 and len(batches) >= 2 * threads and threading.main_thread().is_alive()
        session = self._on_one_core if apart or threads == 1 else self._on_all_cores

        def read(batch: list[Window]) -> list[tuple[Window, list[Values]]]:
            readings = []
            for window in batch:
                ids, adapter = documents[window.row]
                readings.append(Reading(windowing.tokens(window, ids), adapter))
            outputs = self._run(session, readings, layers)
            found, reached = [], 0
            for window, reading in zip(batch, readings, strict=True):
                states = [output[reached : reached + len(reading.ids)] for output in outputs]
                kept = windowing.kept(window)
                found.append((window, [self._moved(*pair)[kept] for pair in zip(layers, states, strict=True)]))
                reached += len(reading.ids)
            return found

        if apart:
            session.opened()
            with ThreadPoolExecutor(threads) as pool:
                yield from chain.from_iterable(pool.map(read, batches))
        else:
            yield from chain.from_iterable(map(read, batches_for(threads)))

    def _run(self, session: Session, windows: Sequence[Reading], layers: Sequence[int]) -> list[Values]:
        """Each layer's states [all the windows' tokens, width]."""
        names = [f"states{layer}" for layer in layers]
        depth = max(layers) + 1
        lower = self._lower
        if lower is None:
            return session.run(names, self._feed(windows, depth))

        def run_lower(missing: list[Ids]) -> Values:
            feed = self._feed([Reading(ids, None) for ids in missing], lower.depth)
            return session.run([f"states{lower.depth - 1}"], feed)[0]

        states = lower.of([window.ids for window in windows], run_lower)
        return session.run(names, self._feed(windows, depth, lower.depth, states))

    def _moved(self, layer: int, states: Values) -> Values:
        """One window's."""
        if self.pooling is None or layer < self._config.num_hidden_layers - 1:
            return states
        whole = torch.ones(1, len(states), dtype=torch.bool)
        return self.pooling.forward(torch.from_numpy(states)[None], whole)[0].numpy()

    def probe(self, windows: Sequence[Reading], outputs: Sequence[str]) -> list[Values]:
        """Any of the graph's outputs, each [all the windows' tokens, width]."""
        return self._on_all_cores.run(outputs, self._feed(windows, self._config.num_hidden_layers))

    def constants(self, selection: LayerSelection) -> dict[str, NDArray[Any]]:
        """For an export: the tables that make `embedded`, and the graph's inputs that are the same for every text."""
        tables = {"words": self._words, "positions": self._positions[: self.windowing.length]}
        adapters = [selection.adapter] if selection.adapter else []
        return tables | self._stacked(adapters) | _layers_run(max(selection.layers) + 1)

    def _feed(
        self, windows: Sequence[Reading], depth: int, first: int = 0, lower_states: Values | None = None
    ) -> dict[str, NDArray[Any]]:
        """The layers from `first` run on the `lower_states`, or else all run on the windows' embeddings."""
        adapters = list(dict.fromkeys(window.adapter for window in windows if window.adapter))
        places = {adapter: number * len(self._places) for number, adapter in enumerate(adapters)}
        embedded = lower_states
        if embedded is None:
            embedded = self._words[np.concatenate([window.ids for window in windows])]
        runs = []
        start = 0
        for (length, adapter), alike in groupby(windows, lambda window: (len(window.ids), window.adapter)):
            end = start + length * (texts := len(list(alike)))
            if lower_states is None:
                embedded[start:end].reshape(texts, length, -1)[:] += self._positions[:length]
            runs.append((start, end, texts, length, -1, places[adapter] if adapter else -1))
            start = end
        feed = {"embedded": embedded, "runs": np.array(runs, np.int64)} | _layers_run(depth, first)
        if not adapters:
            return feed | self._no_adapters
        # Most calls have the adapters of the one before.
        if (last := self._last_stacked)[0] != adapters:
            self._last_stacked = last = adapters, self._stacked(adapters)
        return feed | last[1]

    def _stacked(self, adapters: Sequence[Adapter]) -> dict[str, NDArray[Any]]:
        """They have one rank. Zeros fill the layers that one lacks."""
        own, width = adapters[0].layout.rank if adapters else 0, self._config.hidden_size
        # With one column, the engine takes a kernel whose sums depend on a row's place.
        rank = max(own, 2)
        downs = np.zeros((len(adapters), len(self._places), width, rank), np.float32)
        ups = np.zeros((len(adapters), len(self._places), rank, width), np.float32)
        for number, adapter in enumerate(adapters):
            places = [self._places[name] for name in adapter.layout.targets]
            downs[number, places, :, :own], ups[number, places, :own] = adapter.stacked()
        lowest = min((adapter.lowest_layer for adapter in adapters), default=0)
        return {
            "downs": downs.reshape(-1, width, rank),
            "ups": GAIN * ups.reshape(-1, rank, width),
            "adapted": np.array(lowest, np.int64),
        }


def _layers_run(depth: int, first: int = 0) -> dict[str, NDArray[Any]]:
    return {"first": np.array(first, np.int64), "depth": np.array(depth, np.int64)}
