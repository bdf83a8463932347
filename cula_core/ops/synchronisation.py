"""Fences, barriers and control of what may run when."""

from typing import Any, Literal

from cutlass import Boolean, Float32, Int32, Int64

from cula_core.ops._common import MemoryScope, scope_targets
from cula_core.ops._hooks import cluster_space, hooked_operation
from cula_core.spec import (
    Form,
    Operand,
    Registers,
    Sample,
    address,
    dtype_of,
    group,
    mnemonic,
    operation,
    require,
    scalar,
    targets,
)
from cula_core.spec.operands import spell
from cula_core.spec.slots import packed_kinds

__all__ = [
    "barrier_arrive",
    "barrier_cluster_arrive",
    "barrier_cluster_wait",
    "barrier_sync",
    "clusterlaunchcontrol_try_cancel",
    "elect_sync",
    "exit_thread",
    "fence",
    "fence_mbarrier_init",
    "fence_proxy",
    "fence_tensormap",
    "griddepcontrol",
    "mbarrier_arrive",
    "mbarrier_expect_tx",
    "mbarrier_init",
    "mbarrier_inval",
    "mbarrier_test_wait",
    "mbarrier_try_wait",
    "reg_fence",
    "setmaxnreg",
    "trap",
]

BarrierScope = Literal["cta", "cluster"]
BarrierSpace = Literal["shared", "shared::cluster"]

_ARRIVALS = scalar(Int32, range(1, 1 << 20))
_BYTES = scalar(Int32, range(1 << 20))


@operation(
    Sample(),
    Sample("sc", scope="sys"),
    Sample(scope="cluster"),
    Sample("acquire", scope="cta"),
    Sample("release", scope="cluster", sync_restrict=True),
)
def fence(
    sem: Literal["acq_rel", "sc", "acquire", "release"] = "acq_rel",
    *,
    scope: MemoryScope = "gpu",
    sync_restrict: bool = False,
) -> Form:
    """Order this thread's memory accesses, as the threads in `scope` see them.

    `sync_restrict` narrows a cluster's `release` to the block's shared memory, or its `acquire` to the cluster's.
    """
    if sync_restrict:
        require(
            sem in ("acquire", "release") and scope == "cluster",
            '`sync_restrict` needs "acquire" or "release", and scope="cluster"',
        )
        space = "shared::cta" if sem == "release" else "shared::cluster"
        return Form(
            f"fence.{sem}.sync_restrict::{space}.cluster;", targets=targets.SM90_UP, effect="effectful"
        )
    return Form(
        f"fence.{sem}.{scope};",
        targets=targets.SM90_UP if sem in ("acquire", "release") else scope_targets(scope),
        effect="effectful",
        also=(f"membar.{scope.replace('gpu', 'gl')};",) if sem == "sc" and scope != "cluster" else (),
    )


@operation(
    Sample("async"),
    Sample("async", space="shared::cta"),
    Sample("async", space="shared::cluster"),
    Sample("async", space="global"),
    Sample("alias"),
)
def fence_proxy(
    kind: Literal["async", "alias"],
    *,
    space: Literal["global", "shared", "shared::cta", "shared::cluster"] | None = None,
) -> Form:
    """Order ordinary accesses against those of asynchronous units, such as TMA, or through an aliased address.

    `space` narrows an `async` fence to one state space; `shared` means `shared::cta`.
    """
    require(kind == "async" or space is None, 'only an "async" fence takes a `space`')
    where = "shared::cta" if space == "shared" else space
    return Form(
        f"{mnemonic('fence.proxy', kind, where)};",
        targets=targets.SM90_UP if kind == "async" else targets.ALL,
        effect="effectful",
        inferred={"space": where},
    )


@operation(
    Sample("release"),
    Sample("acquire", Int64),
    Sample("release", scope="cta"),
    Sample("acquire", Int64, scope="sys"),
)
def fence_tensormap(
    sem: Literal["release", "acquire"], ptr: Operand | None = None, *, scope: MemoryScope = "gpu"
) -> Form:
    """Order ordinary writes to a tensor map before TMA's reads of it.

    The writer releases. The thread that issues the copy then acquires the 128 bytes at `ptr`, in global memory.
    The scope must include the writer: acquire a map that the host wrote with `scope="sys"`.
    """
    require(sem == "release" or ptr is not None, '"acquire" needs the tensor map\'s address as `ptr`')
    name = f"fence.proxy.tensormap::generic.{sem}.{scope}"
    if sem == "release":
        return Form(f"{name};", targets=targets.SM90_UP, effect="effectful")
    return Form(
        f"{name} [$ptr], 128;", {"ptr": address("generic")}, targets=targets.SM90_UP, effect="effectful"
    )


@operation(Sample())
def fence_mbarrier_init() -> Form:
    """Release this thread's `mbarrier_init` calls to the cluster. Follow it with a barrier."""
    return Form("fence.mbarrier_init.release.cluster;", targets=targets.SM90_UP, effect="effectful")


@operation(Sample(Int32, Int32), Sample(Int32), Sample(Int32, Int32, aligned=False))
def barrier_sync(barrier: Operand, threads: Operand | None = None, *, aligned: bool = True) -> Form:
    """Wait at named barrier 0 to 15 until `threads` threads, by default the whole block, have reached it.

    `threads` is a multiple of 32. `aligned` promises that all threads of the warp execute this same call.
    """
    return _named_barrier("sync", threads, aligned)


@operation(Sample(Int32, Int32), Sample(Int32, Int32, aligned=False))
def barrier_arrive(barrier: Operand, threads: Operand, *, aligned: bool = True) -> Form:
    """Count towards the `threads` threads of named barrier 0 to 15, without waiting. See `barrier_sync`."""
    return _named_barrier("arrive", threads, aligned)


@operation(Sample(), Sample(sem="relaxed"), Sample(aligned=False), Sample(sem="relaxed", aligned=False))
def barrier_cluster_arrive(*, sem: Literal["release", "relaxed"] = "release", aligned: bool = True) -> Form:
    """Arrive at the barrier of all threads in the cluster, without waiting.

    `aligned` promises that all threads of the warp execute this same call.
    """
    name = mnemonic("barrier.cluster.arrive", sem == "relaxed" and sem, aligned and "aligned")
    return Form(f"{name};", targets=targets.SM90_UP, effect="effectful")


@operation(Sample(), Sample(aligned=False))
def barrier_cluster_wait(*, aligned: bool = True) -> Form:
    """Wait until all threads in the cluster have called `barrier_cluster_arrive`, and acquire their writes."""
    name = mnemonic("barrier.cluster.wait", aligned and "aligned")
    return Form(f"{name};", targets=targets.SM90_UP, effect="effectful")


@operation(Sample(Int32, Int32))
def mbarrier_init(ptr: Operand, count: Operand) -> Form:
    """Make the 8 bytes of shared memory at `ptr` an mbarrier whose phases each take `count` arrivals."""
    return Form(
        "mbarrier.init.shared.b64 [$ptr], $count;",
        {"ptr": address("shared"), "count": _ARRIVALS},
        targets=targets.ALL,
        effect="effectful",
    )


@hooked_operation(
    Sample(Int32),
    Sample(Int32, count=Int32),
    Sample(Int32, expect_tx=Int32),
    Sample(Int32, sem="relaxed", scope="cluster"),
    Sample(Int32, scope="cluster", space="shared::cluster"),
    Sample(Int32, expect_tx=Int32, sem="relaxed", scope="cluster", space="shared::cluster"),
    settle=cluster_space("ptr"),
)
def mbarrier_arrive(
    ptr: Operand,
    *,
    count: Operand | None = None,
    expect_tx: Operand | None = None,
    sem: Literal["release", "relaxed"] = "release",
    scope: BarrierScope = "cta",
    space: BarrierSpace = "shared",
) -> Form:
    """Arrive at an mbarrier once or `count` times, or arrive once and expect `expect_tx` more bytes.

    With `space="shared::cluster"`, `ptr` may be another block's barrier. An address from `mapa` implies that.
    """
    require(
        count is None or expect_tx is None,
        "`expect_tx` arrives once, so it excludes `count`; call ops.mbarrier_expect_tx first",
    )
    extra = {"count": _ARRIVALS} if count else {"expect_tx": _BYTES} if expect_tx else {}
    ordering = None if (sem, scope) == ("release", "cta") else f"{sem}.{scope}"
    name = mnemonic("mbarrier.arrive", "expect_tx" in extra and "expect_tx", ordering, space, "b64")
    return Form(
        f"{name} _, [$ptr]{''.join(f', ${each}' for each in extra)};",
        {"ptr": address(space), **extra},
        targets=targets.SM90_UP if extra or ordering or space != "shared" else targets.ALL,
        effect="effectful",
    )


@hooked_operation(
    Sample(Int32, Int32),
    Sample(Int32, Int32, scope="cluster", space="shared::cluster"),
    settle=cluster_space("ptr"),
)
def mbarrier_expect_tx(
    ptr: Operand, tx_count: Operand, *, scope: BarrierScope = "cta", space: BarrierSpace = "shared"
) -> Form:
    """Make an mbarrier's current phase wait for `tx_count` more bytes of asynchronous copies. Does not arrive."""
    return Form(
        f"mbarrier.expect_tx.relaxed.{scope}.{space}.b64 [$ptr], $tx_count;",
        {"ptr": address(space), "tx_count": _BYTES},
        targets=targets.SM90_UP,
        effect="effectful",
    )


@operation(
    Sample(Int32, Int32),
    Sample(Int32, Int32, scope="cluster"),
    Sample(Int32, Int32, time_limit=Int32, sem="relaxed"),
)
def mbarrier_try_wait(
    ptr: Operand,
    parity: Operand,
    *,
    time_limit: Operand | None = None,
    sem: Literal["acquire", "relaxed"] = "acquire",
    scope: BarrierScope = "cta",
) -> Form:
    """Return whether an mbarrier has completed its phase of this `parity`, 0 for the first.

    It may suspend the thread for a while, which `time_limit` suggests in nanoseconds. Call it in a loop.
    """
    limit = {} if time_limit is None else {"time_limit": scalar(Int32)}
    return Form(
        f"mbarrier.try_wait.parity.{sem}.{scope}.shared.b64 $result, [$ptr], $parity"
        f"{', $time_limit' if limit else ''};",
        {"ptr": address("shared"), "parity": scalar(Int32, range(2)), **limit},
        scalar(Boolean),
        targets=targets.SM90_UP,
        effect="effectful",
    )


@operation(Sample(Int32, Int32), Sample(Int32, Int32, sem="relaxed", scope="cluster"))
def mbarrier_test_wait(
    ptr: Operand,
    parity: Operand,
    *,
    sem: Literal["acquire", "relaxed"] = "acquire",
    scope: BarrierScope = "cta",
) -> Form:
    """As `mbarrier_try_wait`, but never suspend the thread."""
    return Form(
        f"mbarrier.test_wait.parity.{sem}.{scope}.shared.b64 $result, [$ptr], $parity;",
        {"ptr": address("shared"), "parity": scalar(Int32, range(2))},
        scalar(Boolean),
        targets=targets.ALL if (sem, scope) == ("acquire", "cta") else targets.SM90_UP,
        effect="effectful",
    )


@operation(Sample(Int32))
def mbarrier_inval(ptr: Operand) -> Form:
    """End the mbarrier at `ptr`, so that its 8 bytes may serve anything else."""
    return Form(
        "mbarrier.inval.shared.b64 [$ptr];",
        {"ptr": address("shared")},
        targets=targets.ALL,
        effect="effectful",
    )


@operation(Sample(), Sample(mask=Int32))
def elect_sync(*, mask: Operand | None = None) -> Form:
    """Return true in one thread of `mask`, by default the whole warp, all of whose threads must call it.

    The same mask always elects the same thread.
    """
    members = "0xffffffff" if mask is None else "$mask"
    return Form(
        f"elect.sync leader|$result, {members};",
        {} if mask is None else {"mask": scalar(Int32)},
        scalar(Boolean),
        targets=targets.SM90_UP,
        effect="effectful",
        before=".reg .b32 leader;",
        also=(f"elect.sync _|$result, {members};",),
    )


@operation(Sample("inc", 232), Sample("dec", 40))
def setmaxnreg(action: Literal["inc", "dec"], count: int) -> Form:
    """Raise or lower each thread's registers to `count`. All threads of a warpgroup must make the same call.

    `inc` waits until other warps of the block have released enough. The assembler ignores the instruction
    unless it knows the kernel's register count: launch with `min_blocks_per_mp`.
    """
    require(count in range(24, 257, 8), f"`count` must be a multiple of 8 from 24 to 256, not {count}")
    return Form(
        f"setmaxnreg.{action}.sync.aligned.u32 {count};",
        targets=targets.SM90A_UP_SPECIFIC,
        effect="effectful",
    )


@operation(Sample((Float32,) * 4), Sample((Int32,)))
def reg_fence(values: Registers) -> Form:
    """Return `values` unchanged, but keep NVVM from moving their uses above this point. Emits no instruction.

    Use the result in place of `values`.
    """
    dtypes = {dtype_of(kind) for kind in values}
    require(len(dtypes) == 1, f"`values` must be one or more values of one type, not {spell(values)}")
    require(packed_kinds(values) == values, "it takes whole registers; pack narrow values with ops.bitcast")
    slot = group(dtypes.pop(), len(values))
    return Form(
        "", {"values": slot}, slot, targets=targets.ALL, effect="effectful", tied="values", composite=True
    )


@operation(Sample("wait"), Sample("launch_dependents"))
def griddepcontrol(action: Literal["wait", "launch_dependents"]) -> Form:
    """Wait for the grids that this one depends on, or let the grids that depend on it launch."""
    return Form(f"griddepcontrol.{action};", targets=targets.SM90_UP, effect="effectful")


@operation(Sample())
def exit_thread() -> Form:
    """End this thread: PTX's `exit`. Barriers of the whole block no longer wait for it."""
    return Form("exit;", targets=targets.ALL, effect="effectful")


@operation(Sample())
def trap() -> Form:
    """Abort the kernel. The host gets an error, after which its CUDA context is unusable."""
    return Form("trap;", targets=targets.ALL, effect="effectful")


def _named_barrier(action: str, threads: Any, aligned: bool) -> Form:
    slots = {"barrier": scalar(Int32, range(16))}
    if threads is not None:
        slots["threads"] = scalar(Int32, range(32, 1025, 32))
    operands = ", ".join(f"${name}" for name in slots)
    return Form(
        f"{'bar' if aligned else 'barrier'}.{action} {operands};",
        slots,
        targets=targets.ALL,
        effect="effectful",
    )


@operation(Sample(Int32, Int32), Sample(Int32, Int32, multicast=True))
def clusterlaunchcontrol_try_cancel(response: Operand, mbar: Operand, *, multicast: bool = False) -> Form:
    """Ask for the work of a cluster that has not started yet, and count the answer's 16 bytes off on `mbar`.

    The answer goes to `response` in shared memory, where `cute.arch.clc_response` reads it. With `multicast` every
    block of this cluster gets it, at the same offsets.
    """
    name = mnemonic(
        "clusterlaunchcontrol.try_cancel.async.shared::cta.mbarrier::complete_tx::bytes",
        multicast and "multicast::cluster::all",
        "b128",
    )
    return Form(
        f"{name} [$response], [$mbar];",
        {"response": address("shared"), "mbar": address("shared")},
        targets=targets.BLACKWELL_SPECIFIC if multicast else targets.SM100_UP,
        effect="effectful",
    )
