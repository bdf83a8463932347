"""The static side of an operand: all that specs and predicates may see of it.

An operand's *kind* is a DSL numeric class, `int`, `float` or `bool` for a constant, a `PointerKind`, a
tuple of scalar kinds for a register group, or None for an optional operand that was left out.
"""

from dataclasses import dataclass
from typing import Annotated, Any, TypeAlias

import cutlass
from cutlass import cute

from cula_core.dsl import scalars
from cula_core.errors import ArgumentError

# A spec marks its operands with these annotations. Every other parameter is a modifier.
Operand: TypeAlias = Annotated[Any, "one value"]
"""Marks a parameter of a spec as an operand that is one value."""
Registers: TypeAlias = Annotated[Any, "a register group"]
"""Marks a parameter of a spec as an operand that is a group of registers."""


@dataclass(frozen=True)
class PointerKind:
    """A `cute.Pointer`, with its address space and element type where they are known."""

    space: str | None = None
    dtype: Any = None


def kind_of(value: Any) -> Any:
    """The kind of a value in a trace. Emits nothing."""
    kind = type(value)
    if value is None:
        return None
    if kind in scalars.CONSTANT_TYPES or isinstance(value, cutlass.Numeric):
        return kind
    if isinstance(value, (tuple, list, range)):
        return tuple(map(kind_of, value))
    if isinstance(value, cute.Pointer):
        return PointerKind(value.memspace.name, value.dtype)
    if scalars.is_group(value):
        return (value.element_type,) * scalars.group_size(value)
    return type(scalars.numeric(value))


def declared_kind(declared: Any) -> Any:
    """The kind that `explain` or a sample writes as a class, or as a sequence of classes."""
    if isinstance(declared, (tuple, list)):
        return tuple(map(declared_kind, declared))
    if declared is cute.Pointer:
        return PointerKind()
    if declared is None or isinstance(declared, (type, PointerKind)):
        return declared
    return kind_of(declared)


def dtype_of(kind: Any) -> Any:
    """The DSL class of a scalar kind. A constant counts as `Int32`, `Float32` or `Boolean`."""
    dtype = scalars.CONSTANT_TYPES.get(kind, kind)
    if not scalars.is_dtype(dtype):
        raise ArgumentError(f"expected a DSL scalar or a Python number, not {spell(kind)}")
    return dtype


def spell(kind: Any) -> str:
    """A kind, or a modifier's value, as a person would write it."""
    if isinstance(kind, tuple):
        if len(set(kind)) == 1:
            return f"{spell(kind[0])} x {len(kind)}"
        return f"({', '.join(map(spell, kind))})"
    if isinstance(kind, PointerKind):
        return f"a pointer to {kind.space}" if kind.space else "a pointer"
    return kind.__name__ if isinstance(kind, type) else repr(kind)
