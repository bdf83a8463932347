"""Where in a trace we are: inside a kernel or not, and at which line of the user's source."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

from cula_core.dsl import mlir
from cula_core.dsl.build import current_build
from cula_core.errors import ArgumentError

# The attribute of a loop written `cutlass.range(..., vectorize=True)`.
VECTORIZE = "cutlass.vectorize"
LEAVE_THE_LOOP = "Drop `vectorize=True` from the loop, or move this call out of it."

# The simulator sets it, since its reports name source lines.
marks_lines = False


def tracing() -> bool:
    """Whether CuTeDSL is tracing a function in this thread."""
    return _insertion_point() is not None


def in_kernel() -> bool:
    """Whether device code is being traced, so that one helper can serve both kernels and the host."""
    return any(operation.name == "gpu.module" for operation in _enclosing())


def vectorizing() -> bool:
    """Whether this is traced inside `cutlass.range(..., vectorize=True)`, which takes only pure operations."""
    return any(VECTORIZE in operation.attributes for operation in _enclosing())


def require_kernel(what: str) -> None:
    """Raise unless device code is being traced. CuTeDSL itself lets a device op into a host function."""
    if in_kernel():
        return
    place = "in host code" if tracing() else "outside any traced function"
    raise ArgumentError(
        f"{what} was called {place}, but it emits a GPU instruction. "
        "Call it from a @cute.kernel function, or from a function that one calls."
    )


@contextmanager
def emitting_at(loc: Any, ip: Any = None) -> Iterator[None]:
    """Attribute what is emitted inside to `loc`, and put it at `ip` if one is given."""
    with loc, ip or nullcontext():
        yield


def mark_line() -> None:
    """If `marks_lines`, emit nothing at the current line. CuTeDSL gives a load or store the line of what follows it."""
    if marks_lines:
        mlir.llvm.inline_asm(None, [], "", "", has_side_effects=True)


def caller_location() -> Any:
    """The line that called the function that calls this one."""
    frame = sys._getframe(2)
    return mlir.ir.Location.file(frame.f_code.co_filename, frame.f_lineno, 0)


def here() -> Any:
    """The user's line for the op being emitted. Pass it as `loc=` to CuTeDSL functions."""
    return mlir.ir.Location.current


def compile_serially() -> None:
    """Keep this compile on one thread: 4.4.2 deadlocks when one of several kernels fails verification."""
    mlir.ir.Context.current.enable_multithreading(False)


def _enclosing() -> Iterator[Any]:
    """The operations around the point that is being traced, the innermost first."""
    point = _insertion_point()
    operation = None if point is None else point.block.owner.operation
    while operation is not None:
        yield operation
        operation = operation.parent


def _insertion_point() -> Any:
    current_build()  # Whatever emits anything asks this first.
    try:
        return mlir.ir.InsertionPoint.current
    except ValueError:
        return None
