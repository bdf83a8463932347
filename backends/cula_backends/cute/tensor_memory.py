"""Tensor memory through CuTe's copy atoms."""

from typing import Any

from cutlass import Int32, cute
from cutlass.cute.nvgpu import tcgen05

from cula_backends.cute._common import backend, fragment, registers
from cula_core.plugin import Call, here, raw

# For each shape: the lanes that a warp reaches, and the registers and columns of one repeat.
_SHAPES = {"32x32b": (32, 1, 1), "16x64b": (16, 1, 2), "16x128b": (16, 2, 4), "16x256b": (16, 4, 8)}
_LANE_STRIDE = 1 << 16

backend.declines(
    "tcgen05_cp", "tcgen05_mma", because="CuTe's atom builds its own descriptors and elects a thread itself"
)
backend.declines("tcgen05_fence", "tcgen05_mma_ws", because="CuTe has no public call for this instruction")


def _fixed_split(call: Call) -> str | None:
    if call.modifiers["shape"] == "16x32bx2":
        return "CuTe's 16x32bx2 atom derives the half-split offset from a layout"
    return None


@backend.implements(refuse=_fixed_split)
def tcgen05_ld(taddr: Any, *, num: int, shape: str, dtype: Any) -> tuple[Any, ...]:
    atom = cute.make_copy_atom(getattr(tcgen05, f"Ld{shape}Op")(tcgen05.Repetition(num)), Int32)
    destination = cute.make_rmem_tensor(((num * _SHAPES[shape][1], 1),), Int32)
    cute.copy_atom_call(atom, _tile(taddr, shape, num), destination, loc=here())
    return registers(destination, dtype)


@backend.implements(refuse=_fixed_split)
def tcgen05_st(taddr: Any, values: tuple[Any, ...], *, shape: str) -> None:
    num = len(values) // _SHAPES[shape][1]
    atom = cute.make_copy_atom(getattr(tcgen05, f"St{shape}Op")(tcgen05.Repetition(num)), Int32)
    source = cute.make_tensor(fragment(values, Int32).iterator, cute.make_layout(((len(values), 1),)))
    cute.copy_atom_call(atom, source, _tile(taddr, shape, num), loc=here())


@backend.implements()
def tcgen05_wait(kind: str) -> None:
    wait = cute.arch.fence_view_async_tmem_load if kind == "ld" else cute.arch.fence_view_async_tmem_store
    wait(loc=here())


def _tile(taddr: Any, shape: str, num: int) -> Any:
    """The tensor memory that one access covers. With a flat layout the compiler aborts, so it is nested."""
    lanes, _, columns = _SHAPES[shape]
    layout = cute.make_layout((((num * columns, lanes), 1),), stride=(((1, _LANE_STRIDE), 0),))
    return cute.make_tensor(raw.cute_pointer(taddr, "tmem", Int32, 4), layout)
