"""Faster bf16 kernels for a frozen transformer, put under the library's own code.

Without AMX, PyTorch's attention multiplies in MKL, which turns bf16 back into fp32 on AMD. And under autocast
a linear layer casts and lays out its weights at every call.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from branchfit.nn.kernels.bf16 import has_bf16, packed_product

_USUAL_ROWS = 1024
# On shorter texts the loop over them costs more than it saves.
_FEWEST_TOKENS = 128
# Apart from the model, so that it can be copied and pickled, and layers that never run are never packed.
_PRODUCTS, _ROUNDED = WeakIdKeyDictionary(), WeakIdKeyDictionary()


def gains_by_kernels(device: torch.device) -> bool:
    return device.type == "cpu" and _in_bf16() and has_bf16() and not torch.cpu._is_amx_tile_supported()


def _in_bf16() -> bool:
    return torch.is_autocast_enabled("cpu") and torch.get_autocast_dtype("cpu") == torch.bfloat16


class FrozenKernels(TorchFunctionMode):
    """Holds only for the thread that enters it. The weights must never change afterwards."""

    def __torch_function__(
        self,
        function: Callable[..., Any],
        types: object,
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        # A model may leave autocast for a part that needs fp32, as the routers of some mixtures of experts do.
        if function is functional.linear and not kwargs and _in_bf16() and _is_fixed(args[1]):
            return _linear(*args)
        if function is functional.scaled_dot_product_attention and _in_bf16():
            if any(part.requires_grad for part in args[:3]):
                return _attention_with_gradients(*args, **kwargs or {})
            if _is_plain(args, kwargs or {}):
                return _attention(*args, **kwargs or {})
        return function(*args, **kwargs or {})


def _is_fixed(weight: Tensor) -> bool:
    return isinstance(weight, nn.Parameter) and not weight.requires_grad


def _linear(values: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    # The packed product has no gradient, which an adapter below this layer needs.
    if values.requires_grad:
        if weight not in _ROUNDED:
            _ROUNDED[weight] = weight.bfloat16()
        return functional.linear(values, _ROUNDED[weight], bias)
    if weight not in _PRODUCTS:
        _PRODUCTS[weight] = packed_product(weight.bfloat16(), _USUAL_ROWS)
    outputs: Tensor = _PRODUCTS[weight](values.bfloat16(), None if bias is None else bias.bfloat16())
    return outputs


def _attention_with_gradients(*args: Any, **options: Any) -> Tensor:
    """In fp32, whose backward pass is five times as fast on short texts."""

    def exact(value: Any) -> Any:
        return value.float() if isinstance(value, Tensor) and value.is_floating_point() else value

    with torch.autocast("cpu", enabled=False):
        return functional.scaled_dot_product_attention(
            *map(exact, args), **{name: exact(own) for name, own in options.items()}
        )


def _is_plain(args: Sequence[Tensor], options: dict[str, Any]) -> bool:
    """With a key for each query, and no option but a scale and a mask of the keys that it may see."""
    mask = options.get("attn_mask")
    return (
        len(args) == 3
        and args[0].shape == args[1].shape
        and args[0].shape[-2] >= _FEWEST_TOKENS
        and (mask is None or mask.dtype == torch.bool)
        and not any(value for name, value in options.items() if name not in ("attn_mask", "scale"))
    )


def _attention(
    queries: Tensor, keys: Tensor, values: Tensor, attn_mask: Tensor | None = None, scale: float | None = None, **_: Any
) -> Tensor:
    """A text at a time, so that its scores stay in the cache."""
    queries = queries * (queries.shape[-1] ** -0.5 if scale is None else scale)
    allowed = torch.tensor(True) if attn_mask is None else attn_mask
    shape = (*queries.shape[:-1], keys.shape[-2])
    # Softmax ignores what all keys share, but that part can be so large that bf16 scores would lose the rest.
    # The first token is never padding, so the keys that it sees are real ones.
    seen = allowed.expand(shape)[..., :1, :].to(keys.dtype)
    keys = keys - seen @ keys / seen.sum(-1, keepdim=True).clamp(min=1)
    # Not minus infinity: a padded token may see no key at all, and must not give NaN.
    barred = torch.where(allowed, 0, -1e30).bfloat16().expand(shape)
    attended = []
    for row in range(len(queries)):
        scores = queries[row] @ keys[row].contiguous().mT
        if attn_mask is not None:
            scores += barred[row]
        attended.append(scores.softmax(-1) @ values[row].contiguous())
    return torch.stack(attended)
