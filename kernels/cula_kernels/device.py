"""The GPU that a call's tensors are on, or the one that `precompile` stands in for."""

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from typing import NamedTuple

import torch

from cula_core.dsl.target import arch_of, canonical
from cula_core.spec.targets import capability
from cula_kernels import compiled


class Device(NamedTuple):
    arch: str
    processors: int
    """0 for a card that is not there."""

    def launcher(self, make: Callable[..., compiled.Kernel], *form: Hashable) -> compiled.Launch:
        if self.processors:
            return compiled.launcher(self.arch, make, *form)
        compiled.store(self.arch, make, *form)
        return lambda *_: None


_absent: ContextVar[Device | None] = ContextVar("cula_absent_device", default=None)


@contextmanager
def precompile(arch: str) -> Iterator[None]:
    """In this block, a call on tensors of torch's `meta` device compiles its kernel for `arch` into the disk cache.

    It needs no GPU, launches nothing and returns `meta` tensors. A plain `sm_90` means `sm_90a`, which is what
    such a card will look for.
    """
    token = _absent.set(Device(arch_of(*capability(canonical(arch))), 0))
    try:
        yield
    finally:
        _absent.reset(token)


def is_precompiled(tensor: torch.Tensor) -> bool:
    return bool(tensor.is_meta) and _absent.get() is not None


def device_of(tensor: torch.Tensor) -> Device:
    return (tensor.is_meta and _absent.get()) or device(tensor.get_device())


@cache
def device(index: int) -> Device:
    properties = torch.cuda.get_device_properties(index)
    return Device(arch_of(properties.major, properties.minor), properties.multi_processor_count)
