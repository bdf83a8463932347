"""Conversions through `TensorSSA` and `cute.arch`."""

from typing import Any

from cutlass import BFloat16, Float16, Float32, Int32, cute

from cula_backends.cute._common import backend, fragment, needs, registers
from cula_core.plugin import Call, here, raw

_HALVES = {"f16x2": Float16, "bf16x2": BFloat16}


@backend.implements()
def bitcast(x: Any, dtype: Any) -> Any:
    return raw.repack(x, dtype) if isinstance(x, tuple) else raw.reinterpret(x, dtype)


@backend.implements(refuse=needs(cute.arch, "cvt_f32_tf32"))
def cvt_tf32(x: Any) -> Any:
    return Int32(cute.arch.cvt_f32_tf32(x, loc=here()))


@backend.implements()
def pack(lo: Any, hi: Any, *, fmt: str) -> Any:
    halves = cute.make_rmem_tensor(2, _HALVES[fmt])
    halves.store(fragment((lo, hi), Float32).load().to(_HALVES[fmt], loc=here()))
    return registers(halves, Int32)[0]


def _slow_bf16(call: Call) -> str | None:
    return (
        "widening bf16 through CuTe takes one instruction more than asm"
        if call.modifiers["fmt"] == "bf16x2"
        else None
    )


@backend.implements(refuse=_slow_bf16)
def unpack(word: Any, *, fmt: str) -> tuple[Any, ...]:
    return tuple(half.to(Float32, loc=here()) for half in raw.repack((word,), _HALVES[fmt]))
