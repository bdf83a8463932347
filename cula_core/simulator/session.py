"""`simulate`: puts the simulator in the place of the GPU."""

import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from importlib.util import find_spec
from unittest.mock import patch

from cuda.bindings import driver

from cula_core.dsl import trace
from cula_core.dsl.target import arch_of, canonical, has_gpu
from cula_core.errors import ArgumentError, UnknownNameError
from cula_core.posing.card import Card, describing
from cula_core.simulator import device, native
from cula_core.simulator.errors import ORDERING_HAZARDS, SimulationError
from cula_core.simulator.tensor_maps import encode_tiled
from cula_core.spec import targets

_latest_card: list[Card] = []


@contextmanager
def simulate(
    arch: str = "sm_90a",
    *,
    ignore: str | Iterable[str] = (),
    time_limit: float = 60,
    processors: int | None = None,
    reverse: bool = False,
) -> Iterator[list[device.Launch]]:
    """In this block CPU tensors pass for CUDA ones, and every CuTeDSL launch runs on the CPU.

    A launch with a hazard raises `HazardError`. The block gives the list of the launches that had none.

    Args:
        arch: The card's architecture, and the default target.
        ignore: Kinds of hazard not to look for, or "all".
        time_limit: The seconds of CPU time after which a block of a kernel is taken never to end.
        processors: How many multiprocessors the card reports. The default is that of the usual card.
        reverse: Run the warps of a block, and the lanes of a warp, from last to first.
    """
    card, checked = _card(arch, processors), _checked(ignore)
    if not time_limit > 0:
        raise ArgumentError(f"time_limit must be a positive number of seconds, not {time_limit!r}.")
    native.compiler()
    if not find_spec("torch"):
        raise SimulationError(
            "The simulator's memory is torch tensors. Run `pip install 'cula-core[torch]'`."
        )
    from cula_core.simulator.functions import simulating_functions
    from cula_core.simulator.streams import without_streams
    from cula_core.simulator.tensors import as_global_memory

    with ExitStack() as stack:
        if not device.active:
            stack.enter_context(simulating_functions())
            stack.enter_context(without_streams())
            stack.enter_context(patch.object(trace, "marks_lines", True))
            stack.enter_context(patch.object(driver, "cuTensorMapEncodeTiled", encode_tiled))
            stack.enter_context(patch.dict(os.environ, CULA_CACHE="off"))
        stack.enter_context(describing(card))
        stack.enter_context(as_global_memory(card))
        device.active.append(device.Device(card, checked, time_limit, reverse))
        stack.callback(_leave)
        _announce(card)
        yield device.active[-1].launches


def _card(arch: str, processors: int | None) -> Card:
    card = Card.typical(arch_of(*targets.capability(canonical(arch))))
    if processors is None:
        return card
    if not (isinstance(processors, int) and processors > 0):
        raise ArgumentError(f"processors must be a positive whole number, not {processors!r}.")
    return Card(card.arch, processors)


def _checked(ignore: str | Iterable[str]) -> frozenset[str]:
    words = (ignore if isinstance(ignore, str) else ",".join(ignore)).lower().replace(",", " ").split()
    kinds = {word.replace("_", "-").replace("ized", "ised") for word in words}
    for kind in kinds - {*ORDERING_HAZARDS, "all"}:
        raise UnknownNameError("kind of hazard", kind, [*ORDERING_HAZARDS, "all"], " to ignore")
    return frozenset(() if "all" in kinds else ORDERING_HAZARDS) - kinds


def _leave() -> None:
    device.active.pop()
    has_gpu.cache_clear()
    if device.active:
        _announce(device.active[-1].card)
    elif has_gpu():
        _change_card()


def _announce(card: Card) -> None:
    """Have `has_gpu` remember a yes."""
    has_gpu.cache_clear()
    with patch.multiple(driver, cuInit=lambda _: None, cuDeviceGetCount=lambda: (driver.CUresult(0), 1)):
        has_gpu()
    if _latest_card != [card]:
        _change_card(card)


def _change_card(*card: Card) -> None:
    """Our kernels forget what they remember of another card. With no `card`, the real one is back."""
    for module in [each for name, each in sys.modules.items() if name.startswith("cula_kernels.")]:
        for value in vars(module).values():
            if hasattr(value, "cache_clear"):
                value.cache_clear()
    _latest_card[:] = card
