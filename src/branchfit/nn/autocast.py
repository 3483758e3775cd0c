"""Leaving mixed precision, for the parts that compute in a type of their own."""

from contextlib import AbstractContextManager, nullcontext

import torch


def no_autocast(device: torch.device) -> AbstractContextManager[object]:
    """PyTorch's context takes as long as a head's layer, so it is entered only where it has an effect."""
    return torch.autocast(device.type, enabled=False) if torch.is_autocast_enabled(device.type) else nullcontext()
