"""A saved transformer's compiled graph. It is built once, here, and kept in the cache: no model brings its own."""

import json
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from pydantic import ValidationError
from torch import Tensor

from branchfit.cache import cached_entry, usual_cache_folder
from branchfit.console import log
from branchfit.errors import BranchFitError
from branchfit.files import digest
from branchfit.nn.encoders.compiled import TABLES, CompiledEncoder, Reading, outer_weights
from branchfit.nn.encoders.hub import HubSpec
from branchfit.nn.kernels.bert.constants import VERSION, onnx_model
from branchfit.nn.kernels.bert.graph import BertConfig, graph_text
from branchfit.store.encoder import SavedEncoder

_MODEL, _ERROR = "model.onnx", "error.json"
# In the blocks, of which BERT-base has 85 million. The graph and its two sessions each hold a copy.
_MOST_WEIGHTS = 100_000_000
# Random tokens find the large features as well as real text does, in any language.
_PROBE_TEXTS, _PROBE_TOKENS = 16, 32


class Compiled(NamedTuple):
    encoder: CompiledEncoder
    error: float
    """Of its last layer's states against those in fp32, as a share of their spread."""


def bert_config(saved: SavedEncoder) -> BertConfig | None:
    """None if the graph cannot run this encoder."""
    if not isinstance(spec := saved.manifest.encoder, HubSpec) or spec.objective != "masked":
        return None
    try:
        config = BertConfig.model_validate(spec.config)
    except ValidationError:
        return None
    # It keeps all layers' states in one array.
    if spec.pooling and spec.pooling.width(config.hidden_size) != config.hidden_size:
        return None
    weights = config.num_hidden_layers * config.hidden_size * (4 * config.hidden_size + 2 * config.intermediate_size)
    return config if weights <= _MOST_WEIGHTS else None


def compiled(saved: SavedEncoder, config: BertConfig, int8: bool, cache: Path | None) -> Compiled | None:
    """None if the engine fails. The library then runs the encoder, or says what is wrong with it."""
    spec = saved.manifest.encoder
    assert isinstance(spec, HubSpec)

    def build(folder: Path) -> None:
        model, error = _compile(saved, spec, config, int8)
        (folder / _MODEL).write_bytes(model)
        (folder / _ERROR).write_text(json.dumps(error))

    key = digest(saved.fingerprint, graph_text(config, int8), VERSION)[:32]
    try:
        try:
            folder = cached_entry((cache or usual_cache_folder()) / "graphs" / key, build)
            model, error = (folder / _MODEL).read_bytes(), json.loads((folder / _ERROR).read_bytes())
        except (OSError, RuntimeError, BranchFitError):
            # Predicting must work with no disk to write on, and with no home folder.
            model, error = _compile(saved, spec, config, int8)
    except Exception as failure:  # The engine's errors have no other class in common.
        log.warning(f"this encoder cannot be compiled, so it runs more slowly: {str(failure)[:200]}")
        return None
    return Compiled(CompiledEncoder(spec, config, saved.weights(outer_weights(spec)), model), error)


def _compile(saved: SavedEncoder, spec: HubSpec, config: BertConfig, int8: bool) -> tuple[bytes, float]:
    weights, depth = saved.weights(), config.num_hidden_layers
    model, probe = onnx_model(config, weights), _probe(spec, len(weights[TABLES[0]]))
    names = [f"{kind}{layer}" for layer in range(depth) for kind in ("states", "middle")]
    outputs = CompiledEncoder(spec, config, weights, model).probe(probe, ["entered", *names])
    if outputs[0].shape[1] != config.hidden_size:
        raise ValueError("its weights do not fit its own description")
    if not int8:
        return model, 0
    exact = dict(zip(["states-1", *names], map(torch.from_numpy, outputs), strict=True))
    peaks: dict[str, Tensor] = {}
    for layer in range(depth):
        peaks[f"qkv{layer}"] = exact[f"states{layer - 1}"].abs().amax(0)
        peaks[f"wide{layer}"] = exact[f"middle{layer}"].abs().amax(0)
    model, last = onnx_model(config, weights, peaks), exact[top := f"states{depth - 1}"]
    error = torch.from_numpy(CompiledEncoder(spec, config, weights, model).probe(probe, [top])[0]) - last
    return model, float(error.norm() / (last - last.mean(0)).norm())


def _probe(spec: HubSpec, vocab_size: int) -> list[Reading]:
    shape = _PROBE_TEXTS, min(_PROBE_TOKENS, spec.windowing.room)
    rows = torch.randint(vocab_size, shape, generator=torch.Generator().manual_seed(0)).tolist()
    return [Reading(np.array([*spec.opening, *row, *spec.closing]), None) for row in rows]
