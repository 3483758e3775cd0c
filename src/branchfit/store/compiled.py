"""A saved transformer's compiled graph. It is built once, here, and kept in the cache: no model brings its own."""

import json
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from pydantic import ValidationError
from torch import Tensor

from branchfit.cache import cached_entry
from branchfit.errors import BranchFitError
from branchfit.files import digest
from branchfit.nn.encoders.compiled import TABLES, CompiledEncoder, Reading
from branchfit.nn.encoders.hub import HubSpec
from branchfit.nn.kernels.bert.constants import VERSION, onnx_model
from branchfit.nn.kernels.bert.graph import BertConfig, graph_text
from branchfit.store.encoder import SavedEncoder
from branchfit.store.tensors import DamagedFileError

_MODEL, _ERROR = "model.onnx", "error.json"
# An ONNX model holds 2 GB at most.
_MOST_WEIGHTS = 450_000_000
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
    weights = config.num_hidden_layers * config.hidden_size * (4 * config.hidden_size + 2 * config.intermediate_size)
    return config if weights <= _MOST_WEIGHTS else None


def compiled(saved: SavedEncoder, config: BertConfig, int8: bool, cache: Path) -> Compiled:
    spec, tables = saved.manifest.encoder, saved.weights(TABLES)
    assert isinstance(spec, HubSpec)

    def build(folder: Path) -> None:
        model, error = _compile(saved, spec, config, int8)
        (folder / _MODEL).write_bytes(model)
        (folder / _ERROR).write_text(json.dumps(error))

    try:
        folder = cached_entry(
            cache / "graphs" / digest(saved.fingerprint, graph_text(config, int8), VERSION)[:32], build
        )
        model, error = (folder / _MODEL).read_bytes(), json.loads((folder / _ERROR).read_bytes())
    except (OSError, BranchFitError):
        # Predicting must work with no disk to write on.
        model, error = _compile(saved, spec, config, int8)
    return Compiled(CompiledEncoder(spec, config, tables, model), error)


def _compile(saved: SavedEncoder, spec: HubSpec, config: BertConfig, int8: bool) -> tuple[bytes, float]:
    weights, depth = saved.weights(), config.num_hidden_layers
    misfit = DamagedFileError(saved.folder, "holds weights that do not fit its own description")
    try:
        model = onnx_model(config, weights)
        probe = _probe(spec, len(weights[TABLES[0]]))
        names = [f"{kind}{layer}" for layer in range(depth) for kind in ("states", "middle")]
        outputs = CompiledEncoder(spec, config, weights, model).probe(probe, ["entered", *names])
    except MemoryError:
        raise
    except Exception:  # The engine's errors have no other class in common.
        raise misfit from None
    if outputs[0].shape[1] != config.hidden_size:
        raise misfit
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
