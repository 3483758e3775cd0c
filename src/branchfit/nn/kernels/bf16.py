"""oneDNN's bf16 products on a CPU."""

from collections.abc import Callable

import torch
from torch import Tensor


def has_bf16() -> bool:
    """Without these instructions a CPU emulates bf16, more slowly than it runs fp32."""
    return torch.backends.mkldnn.is_available() and torch.cpu._is_avx512_bf16_supported()


def bf16_is_faster() -> bool:
    """Without AMX, which a virtual machine may hide, a Xeon multiplies bf16 at little over half its rate in fp32."""
    # Older versions of PyTorch do not name the processor.
    capabilities = torch.cpu.get_capabilities() if hasattr(torch.cpu, "get_capabilities") else {}
    processor = capabilities.get("cpu_name", "")
    return has_bf16() and (torch.cpu._is_amx_tile_supported() or not processor.startswith("Intel"))


def packed_product(weight: Tensor, rows: int) -> Callable[..., Tensor]:
    """A linear map whose weights are laid out once, for inputs of about that many rows."""
    packed = torch.ops.mkldnn._reorder_linear_weight(weight.contiguous(), rows)
    return lambda values, bias=None: torch.ops.mkldnn._linear_pointwise(values, packed, bias, "none", [], "")
