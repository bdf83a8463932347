"""Tensor memory through CuTe's copy atoms."""

from typing import Any

from cutlass import Int16, Int32, Int64, cute
from cutlass.cute.nvgpu import tcgen05

from cula_backends._costs import COSTLY, SLOW_TO_COMPILE
from cula_backends.cute._common import backend, fragment, nested, registers
from cula_core.plugin import Call, here, raw

# For each shape: the lanes that a warp reaches, and the registers and columns of one repeat.
_SHAPES = {"32x32b": (32, 1, 1), "16x64b": (16, 1, 2), "16x128b": (16, 2, 4), "16x256b": (16, 4, 8)}
_LANE_STRIDE = 1 << 16

backend.declines(
    "tcgen05_cp",
    "tcgen05_mma",
    "tcgen05_mma_block_scale",
    because="CuTe's atom builds its own descriptors and elects a thread itself",
)
backend.declines("tcgen05_fence", "tcgen05_mma_ws", because="CuTe has no public call for this instruction")


def _fixed_split(call: Call) -> str | None:
    if call.modifiers["shape"] == "16x32bx2":
        return "CuTe's 16x32bx2 atom derives the half-split offset from a layout"
    return None


@backend.implements()
def tcgen05_alloc(ptr: Any, columns: Any, *, cta_group: int) -> None:
    destination = raw.cute_pointer(ptr, "shared", Int32, 4)
    cute.arch.alloc_tmem(columns, destination, is_two_cta=cta_group == 2, loc=here())


@backend.implements()
def tcgen05_dealloc(taddr: Any, columns: Any, *, cta_group: int) -> None:
    allocation = raw.cute_pointer(taddr, "tmem", Int32, 4)
    cute.arch.dealloc_tmem(allocation, columns, is_two_cta=cta_group == 2, loc=here())


@backend.implements()
def tcgen05_relinquish(*, cta_group: int) -> None:
    cute.arch.relinquish_tmem_alloc_permit(is_two_cta=cta_group == 2, loc=here())


@backend.implements()
def tcgen05_commit(mbar: Any, *, cta_group: int, multicast: Any) -> None:
    group = tcgen05.CtaGroup.TWO if cta_group == 2 else tcgen05.CtaGroup.ONE
    tcgen05.commit(raw.cute_pointer(mbar, "shared", Int64, 8), multicast, group, loc=here())


def _few_registers(call: Call) -> str | None:
    """The atom's cost is the same for any number, and higher for the shapes of 16 lanes."""
    shape = call.modifiers["shape"]
    is_few = call.modifiers["num"] * _SHAPES[shape][1] < (4 if shape == "32x32b" else 8)
    return SLOW_TO_COMPILE if is_few else None


@backend.implements(refuse=_fixed_split, priority=COSTLY, because=_few_registers)
def tcgen05_ld(taddr: Any, *, num: int, shape: str, dtype: Any, pack: bool) -> tuple[Any, ...]:
    packing = tcgen05.Pack.PACK_16b_IN_32b if pack else tcgen05.Pack.NONE
    op = getattr(tcgen05, f"Ld{shape}Op")(tcgen05.Repetition(num), packing)
    element = Int16 if pack else Int32
    destination = cute.make_rmem_tensor(
        ((num * _SHAPES[shape][1] * 32 // element.width, 1),), element, loc=here()
    )
    source = _tile(taddr, shape, num, element)
    cute.copy_atom_call(cute.make_copy_atom(op, element, loc=here()), source, destination, loc=here())
    return registers(destination, dtype)


def _no_store_atom(call: Call) -> str | None:
    if call.modifiers["unpack"] and len(call.types["values"]) == 1:
        return "CuTe's unpacking atom does not compile for a single register"
    return _fixed_split(call)


@backend.implements(refuse=_no_store_atom, priority=COSTLY, because=SLOW_TO_COMPILE)
def tcgen05_st(taddr: Any, values: tuple[Any, ...], *, shape: str, unpack: bool) -> None:
    num = len(values) // _SHAPES[shape][1]
    packing = tcgen05.Unpack.UNPACK_32b_IN_16b if unpack else tcgen05.Unpack.NONE
    op = getattr(tcgen05, f"St{shape}Op")(tcgen05.Repetition(num), packing)
    element = Int16 if unpack else Int32
    source = nested(fragment(values, element))
    cute.copy_atom_call(
        cute.make_copy_atom(op, element), source, _tile(taddr, shape, num, element), loc=here()
    )


@backend.implements()
def tcgen05_wait(kind: str) -> None:
    wait = cute.arch.fence_view_async_tmem_load if kind == "ld" else cute.arch.fence_view_async_tmem_store
    wait(loc=here())


def _tile(taddr: Any, shape: str, num: int, element: Any) -> Any:
    """The tensor memory that one access covers: one element to a column, even if it fills only half.

    With a flat layout the compiler aborts, so it is nested.
    """
    lanes, _, columns = _SHAPES[shape]
    step = 32 // element.width
    layout = cute.make_layout(
        (((num * columns * step, lanes), 1),), stride=(((step, step * _LANE_STRIDE), 0),), loc=here()
    )
    return cute.make_tensor(raw.cute_pointer(taddr, "tmem", element, 4), layout, loc=here())
