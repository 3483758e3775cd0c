"""Layer-wise relevance propagation, by the conservative rules of Ali et al. (2022).

With attention's weights, each norm's divisor and each activation's slope held at their forward values, a transformer is
affine. Multiply token j's embedding, and every bias that is added at its position, by its presence pⱼ = 1, and it is
linear in p:

    output = Σ pⱼ · ∂output/∂pⱼ

So one backward pass splits an output exactly, and ∂output/∂pⱼ is token j's relevance. The rules go by the kind of
operation, and know no architecture. An operation that has none passes on its plain gradient, which is right for every
linear one.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode, handle_torch_function, has_torch_function

_Function = Callable[..., Tensor]


class Linearised(TorchFunctionMode):
    """Changes gradients and no values. It holds only for the thread that enters it. All weights must be frozen."""

    def __init__(self, presence: Tensor) -> None:
        """`presence` is [batch, tokens]: ones that require a gradient."""
        super().__init__()
        self._presence = presence[..., None]

    def __torch_function__(
        self, function: _Function, types: object, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        rule = _RULES.get(function.__name__)
        if rule is None:
            return function(*args, **kwargs or {})
        return rule(self._presence, function, *args, **kwargs or {})


def activation(function: Callable[[Tensor], Tensor], values: Tensor) -> Tensor:
    """`function(values)`, for a function such as tanh, which the rules would otherwise take for a gate."""
    if has_torch_function((values,)):
        return handle_torch_function(activation, (values,), function, values)
    return function(values)


def _is_by_token(presence: Tensor, values: Tensor) -> bool:
    return values.ndim == 3 and values.shape[:2] == presence.shape[:2]


def _with_bias(presence: Tensor, values: Tensor, bias: Tensor | None) -> Tensor:
    if bias is None:
        return values
    return values.addcmul(presence, bias) if _is_by_token(presence, values) else values + bias


def _embedding(presence: Tensor, function: _Function, *args: Any, **kwargs: Any) -> Tensor:
    """Of tokens, types or positions, which the rows of a batch may share. Others belong to attention's scores."""
    vectors = function(*args, **kwargs)
    is_by_token = _is_by_token(presence, vectors) or _is_by_token(presence[:1], vectors)
    return vectors * presence if is_by_token else vectors


def _linear(
    presence: Tensor, function: _Function, values: Tensor, weight: Tensor, bias: Tensor | None = None
) -> Tensor:
    return _with_bias(presence, function(values, weight), bias)


def _flat_linear(presence: Tensor, function: _Function, bias: Tensor, values: Tensor, weight: Tensor) -> Tensor:
    """With the tokens of all texts in one dimension."""
    if values.shape[0] != presence.numel():
        return function(bias, values, weight)
    return (values @ weight).addcmul(presence.flatten(0, 1), bias)


def _scale_and_shift(presence: Tensor, function: _Function, bias: Tensor, values: Tensor, scale: Tensor) -> Tensor:
    return _with_bias(presence, values * scale, bias) if bias.ndim == 1 else function(bias, values, scale)


def _rms_norm(
    presence: Tensor,
    function: _Function,
    values: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    eps: float | None = None,
) -> Tensor:
    squares = values.detach().square().mean(-1, keepdim=True)
    scale = (squares + (torch.finfo(values.dtype).eps if eps is None else eps)).rsqrt()
    return values * (scale if weight is None else scale * weight)


def _layer_norm(
    presence: Tensor,
    function: _Function,
    values: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    centred = values - values.mean(-1, keepdim=True)
    return _with_bias(presence, _rms_norm(presence, function, centred, normalized_shape, weight, eps), bias)


def _unit_norm(
    presence: Tensor,
    function: _Function,
    values: Tensor,
    p: float = 2,
    dim: int = 1,
    eps: float = 1e-12,
    out: None = None,
) -> Tensor:
    length: Tensor = torch.linalg.vector_norm(values.detach(), p, dim, keepdim=True)
    return values / length.clamp(min=eps)


def _activation(presence: Tensor, function: _Function, values: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """The line from the origin to the function's value."""
    held = values.detach()
    return values * (function(held, *args, **kwargs) / held.masked_fill(held == 0, 1))


def _named_activation(presence: Tensor, marker: _Function, function: _Function, values: Tensor) -> Tensor:
    return _activation(presence, function, values)


def _gate(presence: Tensor, function: _Function, values: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """A factor that only scales another value, as attention's weights or a norm's divisor do."""
    return function(values.detach(), *args, **kwargs)


def _product(presence: Tensor, function: _Function, left: Any, right: Any) -> Tensor:
    """Two factors that both depend on the text share the relevance equally (Achtibat et al., 2024)."""
    if not all(isinstance(factor, Tensor) and factor.requires_grad for factor in (left, right)):
        return function(left, right)
    return (function(left, right.detach()) + function(left.detach(), right)) / 2


def _attention(
    presence: Tensor,
    function: _Function,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """Written out, since the fused kernel's backward pass would also work on the queries and keys."""
    if enable_gqa:
        key = key.repeat_interleave(query.shape[1] // key.shape[1], 1)
        value = value.repeat_interleave(query.shape[1] // value.shape[1], 1)
    scores = query.detach() * (query.shape[-1] ** -0.5 if scale is None else scale) @ key.detach().mT
    if is_causal:
        attn_mask = torch.ones_like(scores[0, 0], dtype=torch.bool).tril()
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        # Not minus infinity: a padded token may see no key at all, and must not give NaN.
        scores = scores.masked_fill(~attn_mask, torch.finfo(scores.dtype).min)
    elif attn_mask is not None:
        scores = scores + attn_mask.detach()
    return scores.softmax(-1) @ value


# By name, which a function shares with the tensor's method.
_RULES: dict[str, _Function] = {
    "embedding": _embedding,
    "linear": _linear,
    "addmm": _flat_linear,
    "addcmul": _scale_and_shift,
    "layer_norm": _layer_norm,
    "rms_norm": _rms_norm,
    "normalize": _unit_norm,
    "scaled_dot_product_attention": _attention,
    "mul": _product,
    "activation": _named_activation,
    **dict.fromkeys(("gelu", "silu", "mish", "relu"), _activation),
    **dict.fromkeys(("softmax", "sigmoid", "tanh", "erf", "rsqrt", "sqrt"), _gate),
}
