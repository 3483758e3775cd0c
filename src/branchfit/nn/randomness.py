"""Layers that draw from a generator of their thread's choosing, so that fits beside each other do not meet.

They draw the same numbers as torch's own layers do on a CPU.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import torch
from torch import Tensor, nn

_GENERATOR: ContextVar[torch.Generator | None] = ContextVar("generator", default=None)
_GLOBAL_GENERATORS = threading.RLock()
BUILDING_LAYERS = threading.RLock()
"""While `transformers` builds a model, it turns `torch.nn.init` off for every thread. Hold this to make layers."""


@contextmanager
def drawing_from(generator: torch.Generator) -> Iterator[None]:
    token = _GENERATOR.set(generator)
    try:
        yield
    finally:
        _GENERATOR.reset(token)


def current_generator() -> torch.Generator | None:
    """None stands for torch's global one."""
    return _GENERATOR.get()


def reseed(device: torch.device, seed: int) -> None:
    """The generator that this thread draws from."""
    generator = current_generator()
    if generator is None:
        seed_global_generators(device, seed)
    else:
        generator.manual_seed(seed)


def seed_global_generators(device: torch.device, seed: int) -> None:
    """The CPU's and this device's. `torch.manual_seed` would reseed every GPU, also those of other work."""
    torch.default_generator.manual_seed(seed)
    if device.type != "cpu":
        state = torch.Generator(device).manual_seed(seed).get_state()
        torch.get_device_module(device).set_rng_state(state, device)


@contextmanager
def global_generators_kept(device: torch.device | None = None) -> Iterator[None]:
    """For one thread at a time. Afterwards, the CPU's and any `device`'s go on as if nothing had been drawn."""
    devices = [device] if device and device.type != "cpu" else []
    with _GLOBAL_GENERATORS, torch.random.fork_rng(devices, device_type=device.type if device else "cpu"):
        yield


class Linear(nn.Linear):
    def reset_parameters(self) -> None:
        nn.init.kaiming_uniform_(self.weight, a=5**0.5, generator=current_generator())
        if self.bias is not None:
            bound = self.in_features**-0.5
            nn.init.uniform_(self.bias, -bound, bound, current_generator())


class Dropout(nn.Dropout):
    def forward(self, input: Tensor) -> Tensor:
        if not (self.training and self.p):
            return input
        return input * torch.empty_like(input).bernoulli_(1 - self.p, generator=current_generator()).div_(1 - self.p)
