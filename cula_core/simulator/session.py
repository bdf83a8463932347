"""`simulate`: puts the simulator in the place of the GPU."""

import atexit
import faulthandler
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from multiprocessing import spawn
from pathlib import Path
from typing import Any

from cula_core.dsl.target import arch_of, canonical
from cula_core.errors import ArgumentError
from cula_core.posing.card import Card
from cula_core.posing.patches import Patches
from cula_core.posing.pose import posing_as
from cula_core.simulator import device, ledger, native
from cula_core.simulator.errors import IGNORABLE_HAZARDS
from cula_core.simulator.functions import simulate_functions
from cula_core.simulator.waivers import kinds_named, project_of, waivers_named
from cula_core.spec import targets

__tracebackhide__ = True  # pytest shows a hazard at the user's call


@contextmanager
def simulate(
    arch: str = "sm_90a",
    *,
    ignore: str | Iterable[str] = (),
    waive: str | Iterable[str] = (),
    time_limit: float = 60,
    processors: int | None = None,
    reverse: bool = False,
) -> Iterator[list[device.Launch]]:
    """In this block CPU tensors pass for CUDA ones, and every CuTeDSL launch runs on the CPU.

    A launch with a hazard raises `HazardError`. If that was in another thread or in a child process, the block
    raises it again as it ends. The block gives the list of this process's launches that had none.

    Args:
        arch: The card's architecture, and the default target.
        ignore: Kinds of hazard not to look for, or "all".
        waive: Lines at which no hazard is reported, such as "gemm.py:120"; or none of one kind, as "race gemm.py:120".
        time_limit: The seconds of CPU time after which a block of a kernel is taken never to end.
        processors: How many multiprocessors the card reports. The default is that of the usual card.
        reverse: Run the blocks of a grid, the warps of a block and the lanes of a warp from last to first.
    """
    chosen = new_device(
        arch, ignore=ignore, waive=waive, time_limit=time_limit, processors=processors, reverse=reverse
    )
    with ledger.opened() as notes, running_on(chosen):
        yield chosen.launches
        for fault in notes.faults():
            if not fault.is_from_this_thread:
                raise fault.error


def new_device(
    arch: str = "sm_90a",
    *,
    ignore: str | Iterable[str] = (),
    waive: str | Iterable[str] = (),
    time_limit: float = 60,
    processors: int | None = None,
    reverse: bool = False,
) -> device.Device:
    """The device with `simulate`'s settings and those of the current directory's project, once they are checked."""
    card, project = _card(arch, processors), project_of(Path.cwd(), {})
    checked = frozenset(IGNORABLE_HAZARDS) - kinds_named(ignore) - project.ignored
    if not time_limit > 0:
        raise ArgumentError(f"time_limit must be a positive number of seconds, not {time_limit!r}.")
    native.compiler()
    return device.Device(card, checked, time_limit, reverse, waivers_named(waive) | project.waivers)


@contextmanager
def running_on(chosen: device.Device) -> Iterator[None]:
    """In this block every launch goes to `chosen`. Whoever opens it judges the faults, from a ledger."""
    with posing_as(chosen.card, "simulated"), Patches() as patches:
        if not device.active:
            simulate_functions(patches)
            patches.once_imported("torch", lambda: _allocate_as_a_card(patches))
            patches.wrap(spawn, "get_preparation_data", _handing_on)
            if not faulthandler.is_enabled():  # so that a crash in native code says where it was
                faulthandler.enable(2)
                patches.callback(faulthandler.disable)
        device.active.append(chosen)
        patches.callback(device.active.pop)
        yield


def _allocate_as_a_card(patches: Patches) -> None:
    from cula_core.simulator.tensors import allocate_as_a_card

    allocate_as_a_card(patches)


def run_on_until_exit(chosen: device.Device) -> None:
    stack = ExitStack()
    atexit.register(stack.close)
    stack.enter_context(running_on(chosen))


class _Inheritance:
    """Unpickling it starts the simulator, which a child of `multiprocessing` does before it imports anything."""

    def __reduce__(self) -> tuple[Any, ...]:
        return run_on_until_exit, (replace(device.active[-1], launches=[]),)


def _handing_on(prepare: Callable[[str], dict[str, Any]]) -> Callable[[str], dict[str, Any]]:
    return lambda name: prepare(name) | {"cula": _Inheritance()}


def _card(arch: str, processors: int | None) -> Card:
    card = Card.typical(arch_of(*targets.capability(canonical(arch))))
    if processors is None:
        return card
    if not (isinstance(processors, int) and processors > 0):
        raise ArgumentError(f"processors must be a positive whole number, not {processors!r}.")
    return Card(card.arch, processors)
