"""The modules of a sentence-transformers folder, read as descriptions and plain tensors. None of them is imported."""

from collections.abc import Mapping
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor

from branchfit.errors import BranchFitError
from branchfit.nn.encoders.pooling import DenseSpec, NormalizeSpec, PoolingSpec
from branchfit.store.encoder import Manifest
from branchfit.store.hub.checkpoint import DENSE_WEIGHTS, MODULES_FILE, Checkpoint, Module

# Older files have a flag for each mode. The modes' vectors stand in this order.
_MODES_BY_FLAG = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
_VECTOR = "sentence_embedding"
_DENSE_NAMES = {"linear.weight": "weight", "linear.bias": "bias", "residual.weight": "projection"}
_ALONE = f"choose another model, or give a copy of its folder without {MODULES_FILE}"


def stated_pooling(checkpoint: Checkpoint) -> PoolingSpec | None:
    """None if it is no embedding model. No prompt is skipped yet, since only the tokenizer can count one."""
    modules = _after_the_transformer(checkpoint)
    if not modules:
        return None
    pooling, *steps = modules
    if pooling.kind != "Pooling":
        raise BranchFitError(f"its module {pooling.kind} stands where BranchFiT knows only Pooling: {_ALONE}")
    config = checkpoint.read_json(pooling.config)
    modes = config.get("pooling_mode") or [mode for flag, mode in _MODES_BY_FLAG.items() if config.get(flag)] or "mean"
    return PoolingSpec(
        modes=[modes] if isinstance(modes, str) else modes,
        steps=tuple(_step(module, checkpoint.read_json(module.config)) for module in steps),
    )


def includes_prompt(checkpoint: Checkpoint) -> bool:
    pooling = _after_the_transformer(checkpoint)[0]
    return bool(checkpoint.read_json(pooling.config).get("include_prompt", True))


def step_weights(checkpoint: Checkpoint) -> dict[str, Tensor]:
    """Named as in `Pooling`."""
    weights: dict[str, Tensor] = {}
    for index, module in enumerate(_after_the_transformer(checkpoint)[1:]):
        if module.kind == "Dense":
            safe, pickled = (checkpoint.folder / module.path / name for name in DENSE_WEIGHTS)
            tensors = load_file(safe) if safe.is_file() else torch.load(pickled, "cpu", weights_only=True)
            weights |= {f"steps.{index}.{_DENSE_NAMES[name]}": tensor for name, tensor in tensors.items()}
    return weights


def _after_the_transformer(checkpoint: Checkpoint) -> list[Module]:
    # Dropout does nothing to a frozen model.
    modules = [module for module in checkpoint.modules() if module.kind != "Dropout"]
    return modules[1:] if modules and modules[0].kind == "Transformer" else modules


def _step(module: Module, config: Mapping[str, Any]) -> DenseSpec | NormalizeSpec:
    on_the_vector = all((config.get(f"module_{end}_name") or _VECTOR) == _VECTOR for end in ("input", "output"))
    if module.kind not in ("Dense", "Normalize") or not on_the_vector:
        raise BranchFitError(f"its module {module.kind} is no Dense or Normalize of a text's vector: {_ALONE}")
    if module.kind == "Normalize":
        return NormalizeSpec()
    path = config.get("activation_function", "torch.nn.Tanh")
    return DenseSpec(
        inputs=config["in_features"],
        outputs=config["out_features"],
        bias=config.get("bias", True),
        activation=path.rpartition(".")[2] if path.startswith("torch.") else path,
        residual=config.get("use_residual", False),
    )


def pooling_warning(manifest: Manifest) -> str | None:
    if not manifest.pooling:
        return None
    return (
        f"{manifest.name} was trained with {manifest.pooling} pooling, but an earlier release stored it to take the "
        "mean of its states: give its own hf: name or folder as the encoder, for a model that pools as it should"
    )
