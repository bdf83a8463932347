"""What a value's type does not tell, read from the instructions that made it.

An address in another block's shared memory is an `Int32` like any other, and a CuTe pointer has no signedness.
"""

import sys
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

import cutlass
from cutlass import cute

from cula_core.dsl import mlir

_MARK = "cula.remote"
_TERMINATORS = ("scf.yield", "scf.condition")

# Until an address has been marked in this process, there is nothing to search for.
_any_marked = False


def mark_remote(address: Any) -> None:
    """Record that the DSL scalar `address` may lie in another block's shared memory."""
    global _any_marked
    if (value := _traced(address)) is not None and (maker := _maker(value)) is not None:
        maker.attributes[_MARK] = mlir.ir.Attribute.parse("unit")
        _any_marked = True


def is_remote(address: Any) -> bool:
    """Whether `address` points to the cluster's shared memory, or was computed from one that is marked."""
    if isinstance(address, cute.Pointer) and (space := address.memspace.name) != "smem":
        return bool(space == "dsmem")
    if not _any_marked or isinstance(address, (cutlass.Int64, cutlass.Uint64)):
        return False
    makers = map(_maker, _ancestors(address, _carries_address))
    return any(maker is not None and _MARK in maker.attributes for maker in makers)


def is_signed(pointer: Any) -> bool | None:
    """The signedness of the integer tensor that `pointer` came from; None if no caller holds such a tensor.

    A view may lose its tensor's unsignedness, so one unsigned tensor on the way decides.
    """
    views = _ancestors(pointer, _is_view)
    frame: FrameType | None = sys._getframe()
    found = set()
    while frame is not None:
        for held in list(frame.f_locals.values()):
            if issubclass(type(held), cute.Tensor) and _traced(held) in views:
                found.add(getattr(held.element_type, "signed", None))
        frame = frame.f_back
    return min(found - {None}, default=None)  # type: ignore[type-var]


def _carries_address(value: Any, maker: Any) -> bool:
    """Conditions and what is read from memory are not addresses, whatever they were computed from."""
    if str(value.type) == "i1":
        return False
    if maker is not None and maker.name == "llvm.inline_asm":
        return "[" not in str(maker.attributes["asm_string"])
    return maker is None or not any(part in maker.name for part in ("load", ".ld", "atomic"))


def _is_view(value: Any, maker: Any) -> bool:
    recast = maker is not None and maker.name == "cute.recast_iter"
    return str(value.type).startswith(("!cute.ptr", "!cute.memref")) and not recast


def _ancestors(thing: Any, follows: Callable[[Any, Any], bool]) -> set[Any]:
    """`thing`'s value and those that it was computed from, as far as `follows(value, maker)` holds."""
    if (start := _traced(thing)) is None:
        return set()
    seen, followed, pending = {start}, set(), [start]
    # Merely reading an operand that is a tensor makes CuTe emit instructions. They must not reach the kernel.
    scratch = mlir.ir.Module.create()
    with mlir.ir.InsertionPoint(scratch.body):
        while pending:
            value = pending.pop()
            if follows(value, _maker(value)):
                followed.add(value)
                sources = {_traced(source) for source in _sources(value)} - seen - {None}
                seen |= sources
                pending += sources
    for emitted in reversed(list(scratch.body.operations)):
        emitted.operation.erase()
    return followed


def _sources(value: Any) -> Iterator[Any]:
    """What `value` was computed from. A loop's or a branch's operands, yields and results align at their ends."""
    if (maker := _maker(value)) is None:
        maker = value.owner.owner.operation
        position = mlir.ir.BlockArgument(value).arg_number - len(value.owner.arguments)
    elif len(maker.regions):
        position = mlir.ir.OpResult(value).result_number - len(maker.results)
    else:
        yield from maker.operands
        return
    if maker.name == "scf.for" and -position > len(maker.results):
        yield maker.operands[0]  # the loop's index starts there
        return
    blocks = [block.operations for region in maker.regions for block in region.blocks]
    ends = [operations[len(operations) - 1].operation for operations in blocks if len(operations)]
    for each in (maker, *(end for end in ends if end.name in _TERMINATORS)):
        if len(each.operands) >= -position:
            yield each.operands[len(each.operands) + position]


def _maker(value: Any) -> Any:
    """The operation whose result `value` is, or None for an argument of a loop or a kernel."""
    owner = value.owner
    return None if isinstance(owner, mlir.ir.Block) else owner.operation


def _traced(thing: Any) -> Any:
    """The plain MLIR value in a scalar, pointer or tensor, or None for a constant. The DSL's own overload `==`."""
    if isinstance(thing, (cutlass.Numeric, cute.Pointer, cute.Tensor)):
        thing = getattr(thing, "value", None)
    return mlir.ir.Value(thing) if isinstance(thing, mlir.ir.Value) else None
