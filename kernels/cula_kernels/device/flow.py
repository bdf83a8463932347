"""Runtime loops and branches as functions, so that the steps of a kernel can be plain Python."""

from collections.abc import Callable
from typing import Any

import cutlass
from cutlass import Boolean, Int32, cute

import cula_core
from cula_core import ops


@cute.jit
def fold(start: Any, stop: Any, step: int, body: Callable[[Int32, Any], Any], carried: Any) -> Any:
    """`carried = body(i, carried)` for each `i` of a runtime range. `carried` is nested tuples of scalars."""
    for i in cutlass.range(start, stop, step, unroll=1):
        carried = body(i, carried)
    return carried


@cute.jit
def repeat(start: Any, stop: Any, step: Any, body: Callable[[Int32], Any]) -> None:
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
    """The result of one of two functions. Both give values nested and typed as `like` is."""
    if condition:
        like = then()
    else:
        like = otherwise()
    return like


@cute.jit
def persist(body: Callable[[Any], tuple[Boolean, Any]], carried: Any) -> Any:
    """`again, carried = body(carried)`, once and then for as long as `again` holds."""
    again = Boolean(True)
    while again:
        again, carried = body(carried)
    return carried


@cute.jit
def spin(is_done: Callable[[], Boolean]) -> None:
    done = is_done()
    while not done:
        done = is_done()


@cute.jit
def doze(is_done: Callable[[], Boolean]) -> None:
    """`spin`, for a wait that is in no hurry. It leaves the issue slots to other warps."""
    done = is_done()
    while not done:
        ops.nanosleep(100)
        done = is_done()


def await_phase(barrier: Int32, parity: Int32) -> None:
    """Before sm_90 a thread cannot sleep on an mbarrier, so it polls."""
    can_sleep = cula_core.supports("mbarrier_try_wait", Int32, Int32, arch=cula_core.current_arch())
    spin(lambda: (ops.mbarrier_try_wait if can_sleep else ops.mbarrier_test_wait)(barrier, parity))


def pick(condition: Any, a: Any, b: Any) -> Any:
    """`a if condition else b`, with no branch, in the type of `a`."""
    if isinstance(condition, bool):
        return type(a)(a if condition else b)
    return type(a)(cutlass.select_(condition, a, type(a)(b)))
