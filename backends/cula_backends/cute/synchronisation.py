"""Synchronisation through `cute.arch`."""

import inspect
from typing import Any

from cutlass import Int64, cute
from cutlass.cute.nvgpu import cpasync

from cula_backends.cute._common import backend, needs
from cula_core.plugin import Call, here, raw

backend.declines("reg_fence", because="CuTe has no public register fence")
backend.declines("elect_sync", because="cute.arch.elect_one opens a branch, and does not give its predicate")


def _only_acq_rel(call: Call) -> str | None:
    return None if call.modifiers["sem"] == "acq_rel" else "cute.arch has only acq_rel fences"


@backend.implements(refuse=_only_acq_rel)
def fence(sem: str, *, scope: str) -> None:
    getattr(cute.arch, f"fence_{sem}_{scope}")(loc=here())


@backend.implements()
def fence_proxy(kind: str, *, space: str | None) -> None:
    window, _, extent = (space or "").partition("::")
    cute.arch.fence_proxy(f"{kind}.{window}" if window else kind, space=extent or None, loc=here())


@backend.implements()
def fence_tensormap(sem: str, ptr: Any) -> None:
    if sem == "release":
        cpasync.fence_tma_desc_release(loc=here())
    else:
        cpasync.fence_tma_desc_acquire(raw.cute_pointer(ptr, "generic", Int64, 64), loc=here())


@backend.implements()
def fence_mbarrier_init() -> None:
    cute.arch.mbarrier_init_fence(loc=here())


def _no_unaligned(call: Call) -> str | None:
    name = call.op.removesuffix("_sync")
    if call.modifiers["aligned"] or _takes(name, "aligned"):
        return None
    return f"this build's cute.arch.{name} is always aligned"


@backend.implements(refuse=_no_unaligned)
def barrier_sync(barrier: Any, threads: Any, *, aligned: bool) -> None:
    options = {} if aligned else {"aligned": False}
    cute.arch.barrier(barrier_id=barrier, number_of_threads=threads, **options, loc=here())


@backend.implements(refuse=_no_unaligned)
def barrier_arrive(barrier: Any, threads: Any, *, aligned: bool) -> None:
    options = {} if aligned else {"aligned": False}
    cute.arch.barrier_arrive(barrier_id=barrier, number_of_threads=threads, **options, loc=here())


@backend.implements()
def barrier_cluster_arrive(*, sem: str, aligned: bool) -> None:
    arrive = cute.arch.cluster_arrive_relaxed if sem == "relaxed" else cute.arch.cluster_arrive
    arrive(aligned=aligned or None, loc=here())


def _no_aligned_wait(call: Call) -> str | None:
    return "cute.arch.cluster_wait is never aligned" if call.modifiers["aligned"] else None


@backend.implements(refuse=_no_aligned_wait)
def barrier_cluster_wait(*, aligned: bool) -> None:
    cute.arch.cluster_wait(loc=here())


@backend.implements()
def mbarrier_init(ptr: Any, count: Any) -> None:
    cute.arch.mbarrier_init(_mbarrier(ptr), count, loc=here())


def _adds_count(call: Call) -> str | None:
    if call.types.keys() & {"count", "expect_tx"}:
        return None
    return "cute.arch.mbarrier_arrive always passes a count, which costs an instruction and needs sm_90"


@backend.implements(refuse=_adds_count)
def mbarrier_arrive(ptr: Any, *, count: Any, expect_tx: Any) -> None:
    if expect_tx is None:
        cute.arch.mbarrier_arrive(_mbarrier(ptr), arrive_count=count, loc=here())
    else:
        cute.arch.mbarrier_arrive_and_expect_tx(_mbarrier(ptr), expect_tx, loc=here())


@backend.implements()
def mbarrier_expect_tx(ptr: Any, tx_count: Any) -> None:
    cute.arch.mbarrier_expect_tx(_mbarrier(ptr), tx_count, loc=here())


@backend.implements()
def mbarrier_try_wait(ptr: Any, parity: Any) -> Any:
    return cute.arch.mbarrier_try_wait(_mbarrier(ptr), parity, loc=here())


@backend.implements()
def setmaxnreg(action: str, count: int) -> None:
    change = cute.arch.setmaxregister_increase if action == "inc" else cute.arch.setmaxregister_decrease
    change(count, loc=here())


@backend.implements(refuse=needs(cute.arch, "griddepcontrol_wait"))
def griddepcontrol(action: str) -> None:
    getattr(cute.arch, f"griddepcontrol_{action}")(loc=here())


def _mbarrier(ptr: Any) -> Any:
    return raw.cute_pointer(ptr, "shared", Int64, 8)


def _takes(name: str, parameter: str) -> bool:
    return parameter in inspect.signature(getattr(cute.arch, name)).parameters
