"""`inline_ptx`: inline assembly whose constraints come from the operands' types."""

from collections.abc import Sequence
from contextvars import ContextVar
from typing import Any

from cula_core.dsl import assembly, trace
from cula_core.errors import UnsupportedError

# True while a backend runs: the instruction then belongs to the line that called the op.
inside_op: ContextVar[bool] = ContextVar("inside_op", default=False)


def inline_ptx(
    code: str,
    /,
    *inputs: Any,
    outputs: Any = (),
    inout: Sequence[Any] = (),
    keep: Sequence[Any] = (),
    predicate: Any = None,
    pure: bool = False,
    loc: Any = None,
    ip: Any = None,
) -> Any:
    """Emit `code`, in which `$0`, `$1`, ... are the outputs, then `inout`, then the inputs.

    An operand is a DSL scalar, a Python constant or a `cute.Pointer`; an output is a DSL numeric class. A
    sequence of either counts as one operand and is written `{a, b, ...}`. `inout` operands are read and
    written in place, and `keep` operands have no number and are only kept alive. Where `predicate` is false
    nothing runs and `inout` keeps its values. `pure` code may be merged, moved or deleted; other code keeps
    its place among memory accesses, so the empty template is a barrier to the compiler.

    Returns the outputs and then the new `inout` values as a tuple, or None if there are none. With one class
    as `outputs` and no `inout`, returns that scalar.
    """
    trace.require_kernel("inline_ptx")
    if trace.vectorizing():
        raise UnsupportedError(f"CuTeDSL cannot vectorise inline PTX. {trace.LEAVE_THE_LOOP}")
    with trace.emitting_at(loc or (trace.here() if inside_op.get() else trace.caller_location()), ip):
        return assembly.emit(
            code, *inputs, outputs=outputs, inout=inout, keep=keep, predicate=predicate, pure=pure
        )
