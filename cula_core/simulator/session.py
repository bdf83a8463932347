"""`simulate`: puts the simulator in the place of the GPU."""

import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from importlib import import_module
from typing import Any
from unittest.mock import patch

from cuda.bindings import driver

from cula_core.dsl.compiler import compile_to_binary
from cula_core.dsl.target import canonical, has_gpu
from cula_core.simulator import device
from cula_core.simulator.host import SimulatedFunction
from cula_core.simulator.tensor_maps import encode_tiled
from cula_core.simulator.tensors import posing_as_cuda

_latest_card: list[tuple[str, int]] = []


@contextmanager
def simulate(arch: str = "sm_90a", *, processors: int = 132, reverse: bool = False) -> Iterator[None]:
    """In this block CPU tensors pass for CUDA ones, and what `cula_core.compile` makes runs on the CPU.

    Args:
        arch: The card's architecture, and the default target.
        processors: How many multiprocessors the card reports.
        reverse: Run the warps of a block, and the lanes of a warp, from last to first.
    """
    card = device.Device(canonical(arch), processors, reverse)
    with ExitStack() as stack:
        for module, name, value in (
            ("cula_core.binary.artifact", "compile_to_binary", _compile),
            ("cuda.bindings.driver", "cuTensorMapEncodeTiled", encode_tiled),
            ("cula_core.dsl.compiler", "has_gpu", lambda: False),
            ("cula_core.dsl.target", "_configured", lambda: card.arch),
        ):
            stack.enter_context(patch.object(import_module(module), name, value))
        stack.enter_context(patch.dict(os.environ, CULA_CACHE="off"))
        stack.enter_context(posing_as_cuda(card))
        device.active.append(card)
        stack.callback(_leave)
        _announce(card)
        yield


def _compile(fn: Any, args: tuple[Any, ...], arch: str, options: str) -> tuple[Any, str, bytes]:
    function, ptx, cubin = compile_to_binary(fn, args, arch, options)
    return SimulatedFunction(function, ptx), ptx, cubin


def _leave() -> None:
    device.active.pop()
    has_gpu.cache_clear()
    if device.active:
        _announce(device.active[-1])


def _announce(card: device.Device) -> None:
    """Have `has_gpu` remember a yes, and the kernels forget what they remember of another card."""
    has_gpu.cache_clear()
    with patch.multiple(driver, cuInit=lambda _: None, cuDeviceGetCount=lambda: (driver.CUresult(0), 1)):
        has_gpu()
    if _latest_card and _latest_card != [(card.arch, card.processors)]:
        for module in [each for name, each in sys.modules.items() if name.startswith("cula_kernels.")]:
            for value in vars(module).values():
                if hasattr(value, "cache_clear"):
                    value.cache_clear()
    _latest_card[:] = [(card.arch, card.processors)]
