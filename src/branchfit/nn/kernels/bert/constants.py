"""The graph with its weights, as the bytes of an ONNX model."""

from collections.abc import Mapping

import torch
from torch import Tensor

from branchfit.nn.kernels.bert.graph import BertConfig, graph_text
from branchfit.nn.kernels.int8 import quantised

VERSION = 1
"""Part of the cache's key. Raise it with any change to the constants, or to the peaks that they are given."""
_NORMS = {"inner": "attention.output.LayerNorm", "outer": "output.LayerNorm"}
_PRODUCTS = {
    "qkv": ("attention.self.query", "attention.self.key", "attention.self.value"),
    "mixed": ("attention.output.dense",),
    "wide": ("intermediate.dense",),
    "narrow": ("output.dense",),
}


def onnx_model(config: BertConfig, weights: Mapping[str, Tensor], peaks: Mapping[str, Tensor] | None = None) -> bytes:
    """`weights` are a `HubEncoder`'s. With `peaks` it is in int8: for some products, each input's largest size."""
    # This import takes most of a second, which is why the result is cached.
    from onnx import numpy_helper, parser

    model = parser.parse_model(graph_text(config, peaks is not None))
    for name, values in _constants(config, weights, peaks).items():
        model.graph.initializer.append(numpy_helper.from_array(values.contiguous().numpy(), name))
    return bytes(model.SerializeToString())


def _constants(
    config: BertConfig, weights: Mapping[str, Tensor], peaks: Mapping[str, Tensor] | None
) -> dict[str, Tensor]:
    found, norms = {}, {"entered": "model.embeddings.LayerNorm"}
    for layer in range(config.num_hidden_layers):
        block = f"model.encoder.layer.{layer}"
        norms |= {f"{name}{layer}": f"{block}.{module}" for name, module in _NORMS.items()}
        for kind, modules in _PRODUCTS.items():
            name = f"{kind}{layer}"
            weight, found[f"{name}_bias"] = (
                torch.cat([weights[f"{block}.{module}.{part}"] for module in modules]).float()
                for part in ("weight", "bias")
            )
            if peaks is not None:
                if name in peaks:
                    factors = _smoothing_factors(peaks[name], weight)
                    weight, found[f"{name}_smoothing"] = weight * factors, 1 / factors
                weight, found[f"{name}_scales"] = quantised(weight)
            found[f"{name}_weight"] = weight.T
    for name, module in norms.items():
        found[f"{name}_gain"], found[f"{name}_shift"] = (
            weights[f"{module}.{own}"].float() for own in ("weight", "bias")
        )
    return found


def _smoothing_factors(peaks: Tensor, weight: Tensor) -> Tensor:
    """A few features leave a layer norm far larger than the rest. The weights take half of that (Xiao et al., 2023).

    The factors are rounded to quarters of an octave, so that machines whose last bits differ make the same graph.
    """
    balanced = (peaks.clamp(min=1e-3) / weight.abs().amax(0).clamp(min=1e-3)).sqrt()
    return (balanced.log2() * 4).round().div(4).exp2()
