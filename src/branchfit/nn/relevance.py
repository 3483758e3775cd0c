"""The rules by which an output's gradient says how much each token matters to it.

Token j has a presence pⱼ, which scales the attention that every other token pays to it, in every layer:

    aᵢⱼ ∝ pⱼ · exp(scoreᵢⱼ)        relevanceⱼ = ∂output / ∂ log pⱼ

At pⱼ = 0 the token is as good as deleted. Each norm's divisor is held at its forward value (Ali et al., 2022), or it
would hide what speaks for a class that is already settled. The rules go by the kind of operation, and know no
architecture. An operation that has none passes on its plain gradient.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

_Function = Callable[..., Tensor]


class Faded(TorchFunctionMode):
    """It holds only for the thread that enters it. All weights must be frozen."""

    def __init__(self, log_presence: Tensor, is_last: Tensor) -> None:
        """Both are [batch, tokens].

        A token's attention to itself does not fade, but for a text's last one: in a causal model no other sees that.
        """
        super().__init__()
        slots = torch.arange(is_last.shape[1], device=is_last.device)
        fades = (slots[:, None] != slots) | is_last[:, None]
        self._shift = (log_presence[:, None] * fades)[:, None]  # [batch, 1, queries, keys]

    def __torch_function__(
        self, function: _Function, types: object, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        rule = _RULES.get(function.__name__)
        if rule is None:
            return function(*args, **kwargs or {})
        return rule(self._shift, function, *args, **kwargs or {})


def _softmax(shift: Tensor, function: _Function, scores: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    is_attention = scores.ndim == 4 and scores.shape[0] == shift.shape[0] and scores.shape[2:] == shift.shape[2:]
    return function(scores + shift if is_attention else scores, *args, **kwargs)


def _attention(
    shift: Tensor,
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
    """Written out, since the fused kernel gives its mask no gradient."""
    if enable_gqa:
        key = key.repeat_interleave(query.shape[1] // key.shape[1], 1)
        value = value.repeat_interleave(query.shape[1] // value.shape[1], 1)
    scores = query * (query.shape[-1] ** -0.5 if scale is None else scale) @ key.mT
    if is_causal:
        attn_mask = torch.ones_like(scores[0, 0], dtype=torch.bool).tril()
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        # Not minus infinity: a padded token may see no key at all, and must not give NaN.
        scores = scores.masked_fill(~attn_mask, torch.finfo(scores.dtype).min)
    elif attn_mask is not None:
        scores = scores + attn_mask
    return _softmax(shift, torch.softmax, scores, -1) @ value


def _rms_norm(
    shift: Tensor,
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
    shift: Tensor,
    function: _Function,
    values: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    centred = values - values.mean(-1, keepdim=True)
    scaled = _rms_norm(shift, function, centred, normalized_shape, weight, eps)
    return scaled if bias is None else scaled + bias


def _unit_norm(
    shift: Tensor, function: _Function, values: Tensor, p: float = 2, dim: int = 1, eps: float = 1e-12, out: None = None
) -> Tensor:
    length: Tensor = torch.linalg.vector_norm(values.detach(), p, dim, keepdim=True)
    return values / length.clamp(min=eps)


def _divisor(shift: Tensor, function: _Function, values: Tensor) -> Tensor:
    """Of a norm that an architecture writes out by hand."""
    return function(values.detach())


# By name, which a function shares with the tensor's method.
_RULES: dict[str, _Function] = {
    "softmax": _softmax,
    "scaled_dot_product_attention": _attention,
    "layer_norm": _layer_norm,
    "rms_norm": _rms_norm,
    "normalize": _unit_norm,
    "rsqrt": _divisor,
    "sqrt": _divisor,
}
