"""Runtime loops and branches as functions, so that the stages of a kernel can be plain Python."""

from collections.abc import Callable
from typing import Any

import cutlass
from cutlass import Boolean, Int32, cute

from cula_core import ops


@cute.jit
def fold(start: Any, stop: Any, step: int, body: Callable[[Int32, Any], Any], carried: Any) -> Any:
    """`carried = body(i, carried)` for each `i` of a runtime range. `carried` is nested tuples of scalars."""
    for i in cutlass.range(start, stop, step, unroll=1):
        carried = body(i, carried)
    return carried


@cute.jit
def repeat(start: Any, stop: Any, step: int, body: Callable[[Int32], Any]) -> None:
    for i in cutlass.range(start, stop, step, unroll=1):
        body(i)


@cute.jit
def when(condition: Boolean | bool, then: Callable[[], Any]) -> None:
    """`then` is not even traced if `condition` is Python's False."""
    if cutlass.const_expr(condition is not False):
        if condition:
            then()


@cute.jit
def branch(condition: Boolean, then: Callable[[], Any], otherwise: Callable[[], Any]) -> None:
    if condition:
        then()
    else:
        otherwise()


@cute.jit
def either(condition: Boolean, then: Callable[[], Any], otherwise: Callable[[], Any], like: Any) -> Any:
    """The result of one of two functions. Both give values of the same form as `like`."""
    if condition:
        like = then()
    else:
        like = otherwise()
    return like


def seldom(condition: Boolean, then: Callable[[], Any]) -> None:
    """`when`, for straight code that ptxas would turn into predicates. See `rarely`."""
    (rounds,) = ops.reg_fence((pick(condition, Int32(1), 0),))
    repeat(0, rounds, 1, lambda _: then())


def rarely(condition: Boolean, then: Callable[[Int32, Any], Any], inputs: Any, otherwise: Any) -> Any:
    """The result of `then(zero, inputs)` if `condition` holds, and else the values `otherwise`.

    ptxas turns a branch around straight code into predicates, however long the code, and every warp then issues
    all of it. It leaves a loop alone, so this is a loop of no or one round. `zero` and `inputs`, which are rows of
    scalars, change from round to round, so what `then` computes from them is not hoisted into spilled registers.
    """
    (rounds,) = ops.reg_fence((pick(condition, Int32(1), 0),))
    spent = tuple(tuple(type(x)(0) for x in row) for row in inputs)
    return fold(0, rounds, 1, lambda zero, carried: (then(zero, carried[1]), spent), (otherwise, inputs))[0]


def finished(rows: Any) -> Any:
    """`rows` of scalars, computed before anything that follows. The grid must be flat.

    ptxas interleaves straight code until the registers run out, and then some. A loop that never runs parts it.
    """
    rows = tuple(tuple(ops.reg_fence(row)) for row in rows)
    repeat(1, cute.arch.grid_dim()[1], 1, lambda _: ops.nanosleep(1))
    return rows


@cute.jit
def await_phase(barrier: Int32, parity: Int32) -> None:
    done = ops.mbarrier_try_wait(barrier, parity)
    while not done:
        done = ops.mbarrier_try_wait(barrier, parity)


def pick(condition: Any, a: Any, b: Any) -> Any:
    """`a if condition else b`, with no branch, in the type of `a`."""
    if isinstance(condition, bool):
        return type(a)(a if condition else b)
    return type(a)(cutlass.select_(condition, a, type(a)(b)))
