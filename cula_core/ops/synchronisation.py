"""Fences, barriers and control of what may run when."""

from typing import Literal

from cutlass import Float32, Int32

from cula_core.spec import Form, Registers, Sample, dtype_of, group, operation, require, targets
from cula_core.spec.operands import spell
from cula_core.spec.slots import packed_kinds

__all__ = ["griddepcontrol", "reg_fence"]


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
