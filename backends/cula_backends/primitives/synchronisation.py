"""Synchronisation through Primitives."""

from typing import Any

from cula_backends.primitives._common import backend, member, prims
from cula_core.plugin import Call, here, raw

backend.declines("reg_fence", because="Primitives have no register fence")


def _no_one_way_fence(call: Call) -> str | None:
    if call.modifiers["sem"] in ("acquire", "release"):
        return "Primitives' one-way fences are all restricted to shared memory"
    return None


@backend.implements(refuse=_no_one_way_fence)
def fence(sem: str, *, scope: str) -> None:
    emit = prims.memory_barrier if sem == "sc" else prims.fence_acq_rel
    emit(member("MemScope", scope), loc=here())


@backend.implements()
def fence_proxy(kind: str, *, space: str | None) -> None:
    window, _, extent = (space or "").partition("::")
    prims.fence_proxy(
        member("Proxy", f"{kind}_{window}" if window else kind),
        space=prims.SharedSpace[f"shared_{extent}"] if extent else None,
        loc=here(),
    )


@backend.implements()
def fence_tensormap(sem: str, ptr: Any, *, scope: str) -> None:
    if sem == "release":
        prims.fence_proxy_release(member("MemScope", scope), loc=here())
    else:
        prims.fence_proxy_acquire(member("MemScope", scope), raw.pointer(ptr, "generic"), 128, loc=here())


@backend.implements()
def fence_mbarrier_init() -> None:
    prims.fence_mbarrier_init(loc=here())


@backend.implements()
def barrier_sync(barrier: Any, threads: Any, *, aligned: bool) -> None:
    _barrier("cta_sync", aligned)(barrier, thread_count=threads, loc=here())


@backend.implements()
def barrier_arrive(barrier: Any, threads: Any, *, aligned: bool) -> None:
    _barrier("cta_arrive", aligned)(barrier, threads, loc=here())


@backend.implements()
def barrier_cluster_arrive(*, sem: str, aligned: bool) -> None:
    _barrier("cluster_arrive_relaxed" if sem == "relaxed" else "cluster_arrive", aligned)(loc=here())


@backend.implements()
def barrier_cluster_wait(*, aligned: bool) -> None:
    _barrier("cluster_wait", aligned)(loc=here())


@backend.implements()
def mbarrier_init(ptr: Any, count: Any) -> None:
    prims.mbarrier_init(raw.pointer(ptr, "shared"), count, loc=here())


def _adds_count(call: Call) -> str | None:
    sem, scope, space = (call.modifiers[name] for name in ("sem", "scope", "space"))
    if call.types.keys() & {"count", "expect_tx"} or space != "shared" or (sem, scope) == ("release", "cta"):
        return None
    return "with `sem` or `scope`, Primitives add a count of one, which costs an instruction"


@backend.implements(refuse=_adds_count)
def mbarrier_arrive(ptr: Any, *, count: Any, expect_tx: Any, sem: str, scope: str, space: str) -> None:
    ordering = {"scope": member("MemScope", scope), "relaxed": sem == "relaxed"}
    if expect_tx is None:
        prims.mbarrier_arrive(raw.pointer(ptr, space), count=count, **ordering, loc=here())
    else:
        prims.mbarrier_arrive_expect_tx(raw.pointer(ptr, space), expect_tx, **ordering, loc=here())


@backend.implements()
def mbarrier_expect_tx(ptr: Any, tx_count: Any, *, scope: str, space: str) -> None:
    prims.mbarrier_expect_tx(raw.pointer(ptr, space), tx_count, scope=member("MemScope", scope), loc=here())


@backend.implements()
def mbarrier_try_wait(ptr: Any, parity: Any, *, time_limit: Any, sem: str, scope: str) -> Any:
    pointer = raw.pointer(ptr, "shared")
    ordering = {"scope": member("MBarrierScope", scope), "order": member("MemOrder", sem)}
    if time_limit is None:
        return prims.mbarrier_wait_parity(pointer, parity, prims.MBarrierWait.TRY, **ordering, loc=here())
    return prims.mbarrier_try_wait_parity(pointer, parity, time_limit=time_limit, **ordering, loc=here())


@backend.implements()
def elect_sync(*, mask: Any) -> Any:
    return prims.elect_sync(**({} if mask is None else {"membermask": mask}), loc=here())


@backend.implements()
def setmaxnreg(action: str, count: int) -> None:
    prims.setmaxregister(count, member("SetMaxRegisterAction", f"{action}rease"), loc=here())


@backend.implements()
def griddepcontrol(action: str) -> None:
    prims.griddepcontrol(member("GridDepAction", action), loc=here())


def _barrier(name: str, aligned: bool) -> Any:
    return getattr(prims, f"barrier_{name}_aligned" if aligned else f"barrier_{name}")
