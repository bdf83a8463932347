"""The simulated card, and the launch of one kernel on it."""

import ctypes
import threading
import time
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import lru_cache
from math import prod
from pathlib import Path
from typing import NamedTuple

from cula_core.binary import ptx as reader
from cula_core.posing import memory
from cula_core.posing.card import Card
from cula_core.simulator import findings, ledger, native
from cula_core.simulator.errors import IGNORABLE_HAZARDS, Hazard, HazardError, LaunchError, SimulationError
from cula_core.simulator.kernel import SHARED_START, Kernel, read_kernel
from cula_core.simulator.places import path_of
from cula_core.simulator.translate import stack_size, to_c
from cula_core.simulator.waivers import Project, Waiver, project_of
from cula_core.spec import targets

__tracebackhide__ = True  # pytest shows a hazard at the user's call
Extents = tuple[int, ...]

_LOCK = threading.Lock()
_MAX_CLUSTER = 16
_ON_NOISE, _ON_ZEROS = 1, 2


class Geometry(NamedTuple):
    """What a launch asks for. `shared` is its dynamic shared memory, in bytes."""

    grid: Extents
    block: Extents
    cluster: Extents
    shared: int


@dataclass(frozen=True)
class Launch:
    """A kernel that ran to its end with no hazard, and the CPU time that it took.

    It is `excused` if the settings ignore a kind of hazard, or waive one of its lines.
    """

    kernel: str
    grid: Extents
    block: Extents
    cluster: Extents
    seconds: float
    excused: bool


@dataclass(frozen=True)
class Device:
    card: Card
    checked: frozenset[str]
    time_limit: float
    reverse: bool
    waivers: frozenset[Waiver] = frozenset()
    projects: dict[Path, Project] = field(default_factory=dict)
    launches: list[Launch] = field(default_factory=list)

    def launch(self, ptx: str, name: str, geometry: Geometry, arguments: Sequence[int]) -> None:
        """Run the entry `name` to its end. `arguments` holds the address of each parameter's value."""
        kernel, library, places, folders = _loaded(ptx, name)
        geometry = geometry._replace(cluster=kernel.directive("reqnctapercluster") or geometry.cluster)
        if fault := self._fault(kernel, geometry):
            raise LaunchError(f"Cannot launch {name[:100]}: {fault}.")
        space = ctypes.create_string_buffer(kernel.sizes["param"] + 128)
        parameters = ctypes.addressof(space) + -ctypes.addressof(space) % 128
        for index, (offset, size) in enumerate(kernel.parameters):
            ctypes.memmove(parameters + offset, arguments[index], size)
        *extents, shared = geometry
        theirs = (project_of(each, self.projects).waivers for each in folders)
        waived = _waived(ptx, name, self.waivers.union(*theirs))
        launch = _Launch(
            *(ctypes.cast(library.kernel, ctypes.c_void_p), parameters),
            *(ctypes.addressof(places), ctypes.addressof(waived), *extents),
            *(kernel.sizes["param"], kernel.dynamic_shared + shared, shared, stack_size(kernel)),
            *(self.card.processors, self.reverse, kernel.starting_registers),
            *(self._residents(kernel, geometry), findings.bits_of(self.checked)),
        )
        live, runtime = memory.regions(), native.runtime()
        with _LOCK, ExitStack() as stack:
            stack.callback(runtime.sim_forget_memory)
            for storage in live:
                runtime.sim_allow(ctypes.c_void_p(storage.data_ptr()), ctypes.c_uint64(storage.nbytes()))
            library.prepare()
            start = time.thread_time()
            if found := self._hazards(runtime, kernel, launch):
                raise HazardError(found)
        excused = any(waived) or not self.checked.issuperset(IGNORABLE_HAZARDS)
        self.launches.append(Launch(name, *geometry[:3], time.thread_time() - start, excused))
        ledger.note_launch(self.launches[-1])

    def holds_at_once(self, ptx: str, name: str, geometry: Geometry) -> bool:
        """Whether the card has room for the whole grid, as a cooperative launch needs."""
        return prod(geometry.grid) <= self._residents(_loaded(ptx, name)[0], geometry) * prod(
            geometry.cluster
        )

    def _residents(self, kernel: Kernel, geometry: Geometry) -> int:
        """The clusters that the card holds at once. Only ptxas knows the registers, so they are taken to suffice."""
        limits, threads = self.card.attributes, -(-prod(geometry.block) // 32) * 32
        blocks = min(
            limits["MAX_BLOCKS_PER_MULTIPROCESSOR"],
            limits["MAX_THREADS_PER_MULTIPROCESSOR"] // threads,
            limits["MAX_SHARED_MEMORY_PER_MULTIPROCESSOR"] // (kernel.dynamic_shared + geometry.shared),
        )
        return max(blocks * self.card.processors // prod(geometry.cluster), 1)

    def _hazards(self, runtime: ctypes.CDLL, kernel: Kernel, launch: "_Launch") -> list[Hazard]:
        found = self._run(runtime, kernel, launch)
        certain = [each for each in found if each.kind != findings.SUSPECT]
        # A read that is out of order often finds nothing written, and that is no second fault.
        if len(certain) == len(found) or any(each.kind in IGNORABLE_HAZARDS for each in certain):
            return certain
        if not certain and all(self._is_same(kernel, launch, each) for each in (_ON_NOISE, _ON_ZEROS)):
            return []
        return [
            replace(each, kind="uninitialised") if each.kind == findings.SUSPECT else each for each in found
        ]

    def _is_same(self, kernel: Kernel, launch: "_Launch", contents: int) -> bool:
        """Whether the launch, run again with other contents in its unwritten shared memory, has the same result.

        Many kernels read whole tiles and discard the rows that they never wrote.
        """
        runtime = native.runtime()
        runtime.sim_rewind_memory()
        launch.checked, launch.replays = 0, contents
        fails = bool(self._run(runtime, kernel, launch))
        return not runtime.sim_restore_memory() and not fails

    def _run(self, runtime: ctypes.CDLL, kernel: Kernel, launch: "_Launch") -> list[Hazard]:
        progress = ctypes.c_uint64.in_dll(runtime, "sim_progress")
        since = time.thread_time()
        try:
            if not runtime.sim_start(ctypes.byref(launch)):
                raise SimulationError("There is no memory for the stacks of this kernel's threads.")
            seen = 0
            while runtime.sim_continue(time.thread_time() - since > self.time_limit):
                if progress.value != seen:
                    seen, since = progress.value, time.thread_time()
        finally:
            runtime.sim_finish()
        return list(findings.hazards(runtime, kernel, self.time_limit))

    def _fault(self, kernel: Kernel, geometry: Geometry) -> str | None:
        grid, block, cluster, shared = geometry
        shared += kernel.dynamic_shared - SHARED_START
        arch, capacity = self.card.arch, self.card.shared_capacity
        if not _runs_on(kernel.target, arch):
            return f"it was compiled for {kernel.target}, and the simulated card is {arch}"
        largest = tuple(self.card.attributes[f"MAX_GRID_DIM_{axis}"] for axis in "XYZ")
        if not all(0 < extent <= limit for extent, limit in zip(grid, largest, strict=True)):
            return f"each extent of the grid {grid} must be from 1 up to {largest}"
        if not 0 < prod(block) <= prod(kernel.directive("maxntid") or (1024,)):
            return f"it was not compiled for a block of {block}"
        if (kernel.directive("reqntid") or block) != block:
            return f"it was not compiled for a block of {block}"
        if not 0 < prod(cluster) <= (_MAX_CLUSTER if self.card.capability >= (9, 0) else 1):
            return f"{arch} has no clusters of {cluster}"
        if any(whole % part for whole, part in zip(grid, cluster, strict=True)):
            return f"the grid {grid} is not made of whole clusters of {cluster}"
        return (
            f"it asks for {shared} bytes of shared memory, and {arch} has {capacity}"
            if shared > capacity
            else None
        )


active: list[Device] = []
"""The devices of the `simulate` blocks that are open, innermost last."""


def _runs_on(target: str, arch: str) -> bool:
    """A cubin runs on later minor versions too, unless it is for one card's own instructions."""
    (major, minor), card = targets.capability(target.replace("sm_101", "sm_110")), targets.capability(arch)
    return major == card[0] and (minor == card[1] if target.endswith("a") else minor <= card[1])


class _Launch(ctypes.Structure):
    """`Launch` of simulator.h."""

    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("kernel", "parameters", "places", "waived")),
        *((name, ctypes.c_uint32 * 3) for name in ("grid", "block", "cluster")),
        *((name, ctypes.c_uint32) for name in ("parameter_size", "shared_end", "dynamic_shared")),
        *((name, ctypes.c_uint32) for name in ("stack_size", "processors", "reverse", "registers")),
        *((name, ctypes.c_uint32) for name in ("residents", "checked", "replays")),
    )


@lru_cache(maxsize=64)
def _loaded(ptx: str, name: str) -> tuple[Kernel, ctypes.CDLL, ctypes.Array[ctypes.c_uint32], set[Path]]:
    """The kernel, its code, `Launch.places`, and the folders of its source."""
    kernel = read_kernel(reader.read(ptx), name)
    places, first_lines = (ctypes.c_uint32 * (ptx.count("\n") + 2))(), dict[object, int]()
    for statement, _ in kernel.steps:
        places[statement.line] = first_lines.setdefault(
            statement.sources[:1] or statement.line, statement.line
        )
    sources = {each for statement, _ in kernel.steps for each in statement.sources}
    return kernel, native.load_kernel(to_c(kernel)), places, {path_of(each).parent for each in sources}


@lru_cache(maxsize=64)
def _waived(ptx: str, name: str, waivers: frozenset[Waiver]) -> ctypes.Array[ctypes.c_uint32]:
    """`Launch.waived`."""
    kernel, _, places, _ = _loaded(ptx, name)
    waived = (ctypes.c_uint32 * len(places))()
    for waiver in waivers:
        for statement, _ in kernel.steps:
            if any(waiver.covers(path_of(each), each.line) for each in statement.sources):
                waived[statement.line] |= findings.bits_of(waiver.kinds)
    return waived
