"""Weight matrices as 8-bit integers, with a scale for each output."""

import torch
from torch import Tensor
from torch.nn import functional


def quantised(weight: Tensor) -> tuple[Tensor, Tensor]:
    """Integers [outputs, inputs] and scales [outputs].

    A CPU without VNNI adds each two neighbouring products in 16 bits. With inputs up to 255, that
    saturates unless the two weights sum to 128 or less. The usual cure of 7 bits rounds more coarsely.
    """
    even = functional.pad(weight, (0, weight.shape[1] % 2))
    pairs = (even[:, ::2] + even[:, 1::2]).abs_().amax(1)
    scales = torch.maximum(pairs, weight.abs().amax(1)).clamp(min=1e-20) / 127
    return (weight / scales[:, None]).round_().to(torch.int8), scales
