"""Mixed precision for the peers that train, on a CPU that is quicker in bf16. The weights stay in fp32."""

import torch


def mixed_precision(device: torch.device) -> torch.autocast:
    is_quicker = device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()
    return torch.autocast("cpu", torch.bfloat16, enabled=is_quicker)
