"""Every trick that steers the compiler. None changes a result.

Each states its symptom, which is how to tell whether a new CuTeDSL still needs it: take the trick out, and run
`cula check`.
"""

from collections.abc import Callable
from typing import Any

from cutlass import Boolean, Int32, Int64, Uint32, cute

import cula_core
from cula_core import inline_ptx, ops
from cula_kernels.device.flow import fold, pick, repeat


def assembler_options(*, crowded: bool) -> str:
    """The compile options of a chunked kernel. A `crowded` one needs nearly all 255 registers.

    Symptom: at its default level ptxas moves arithmetic far ahead of its use, and the kernel spills.
    Builds: all for a crowded kernel, and those before 4.6 for any chunked kernel. Before 4.6.2 CuTeDSL drops
    `--ptxas-options`, so the level has to be its own.
    """
    build = cula_core.current_build()
    if not crowded and not build.before("4.6"):
        return ""
    return "--opt-level 1" if build.before("4.6.2") else "--ptxas-options=-O1"


def launch_bounds(resident: int | None = None) -> dict[str, object]:
    """Keywords for `launch` that give a block all the registers, or its share among `resident` threads.

    Symptom: with no bounds, ptxas delays loads or spills a little, so that one more block fits a multiprocessor.
    Builds: all. A `min_blocks_per_mp` above 1 would say the same as `resident`, but needs a driver to compile.
    """
    return {"min_blocks_per_mp": 1} | ({"max_number_threads": (resident, 1, 1)} if resident else {})


def issue_loads() -> None:
    """Keep the loads above this call in flight together. ptxas moves no load past a warp barrier.

    Symptom: to save registers ptxas moves each load down to its first use, which puts their latencies in series.
    Builds: all.
    """
    cute.arch.sync_warp()


def forget_loads() -> None:
    """Make the shared loads below this call load again what was loaded above it.

    Symptom: ptxas merges the two loads and keeps the values in registers between them, and the kernel spills.
    Builds: all.
    """
    cute.arch.sync_warp()


def seldom(condition: Boolean, then: Callable[[], Any]) -> None:
    """`when`, as a loop of no or one round, which ptxas leaves alone.

    Symptom: ptxas turns a branch around straight code into predicates, however long the code, and every warp then
    issues all of it.
    Builds: all.
    """
    repeat(0, _rounds(condition), 1, lambda _: then())


def seldom_else(condition: Boolean, then: Callable[[Int32], Any], otherwise: Any) -> Any:
    """`seldom` with a result: that of `then(zero)` if `condition` holds, and else `otherwise`.

    Symptom: that of `seldom`. And what does not depend on `zero` is hoisted out of the loop.
    Builds: all.
    """
    return fold(0, _rounds(condition), 1, lambda zero, _: then(zero), otherwise)


def finished(rows: Any) -> Any:
    """`rows` of scalars, computed before anything that follows. A loop that never runs, in a flat grid, parts them.

    Symptom: ptxas interleaves two long stretches of straight code until the registers run out, and spills.
    Builds: all.
    """
    rows = tuple(tuple(ops.reg_fence(row)) for row in rows)
    repeat(1, cute.arch.grid_dim()[1], 1, lambda _: ops.nanosleep(1))
    return rows


def fresh_lane() -> Int32:
    """The lane's index, read anew.

    Symptom: all that follows from the index alone is computed before the loops, and the kernel spills.
    Builds: all.
    """
    return Int32(Uint32(inline_ptx("mov.u32 $0, %laneid;", outputs=Int32)) & 31)


def fresh_block() -> Int32:
    """The block's index, read anew.

    Symptom: an address that is needed before a loop and after it is kept throughout, and the kernel spills.
    Builds: 4.7.1 and 4.9.1.
    """
    return Int32(inline_ptx("mov.u32 $0, %ctaid.x;", outputs=Int32))


def stepped(address: Int64, index: Int32, stride: Uint32) -> Int64:
    """`address + index * stride`, in one instruction.

    Symptom: written as arithmetic it becomes a product of 64-bit numbers, which takes several.
    Builds: all.
    """
    return inline_ptx("mad.wide.u32 $0, $1, $2, $3;", index, stride, address, outputs=Int64, pure=True)


def stream_out_if(condition: Boolean, address: Int64, words: tuple[Int32, ...]) -> None:
    """`ops.st_global` of four words with `cop="cs"`, if `condition` holds.

    Symptom: written with `when`, stores that share a condition get a branch, which is slow between warpgroup products.
    Builds: all.
    """
    inline_ptx("st.global.cs.v4.b32 [$0], $1;", address, words, predicate=condition)


def lane_index() -> Int32:
    """Symptom: ptxas reads the special register again in each round of a loop, and waits for it.

    Builds: all.
    """
    lane = cute.arch.lane_idx()
    return ops.shfl(lane, lane) & 31


def _rounds(condition: Boolean) -> Int32:
    """1 or 0, in a way that the compiler cannot see through."""
    return ops.reg_fence((pick(condition, Int32(1), 0),))[0]
