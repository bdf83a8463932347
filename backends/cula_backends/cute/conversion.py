"""Conversions through `TensorSSA` and `cute.arch`."""

from typing import Any

import cutlass
from cutlass import Float16, Float32, Int32, Uint16, cute

from cula_backends._costs import COSTLY
from cula_backends.cute._common import backend, needs
from cula_core.plugin import Call, here, raw

_ELEMENTS = {
    "f16x2": Float16,
    "bf16x2": cutlass.BFloat16,
    "e4m3x2": cutlass.Float8E4M3FN,
    "e5m2x2": cutlass.Float8E5M2,
    "ue8m0x2": cutlass.Float8E8M0FNU,
}


@backend.implements()
def bitcast(x: Any, dtype: Any) -> Any:
    return raw.repack(x, dtype) if isinstance(x, tuple) else raw.reinterpret(x, dtype)


@backend.implements(refuse=needs(cute.arch, "cvt_f32_tf32"))
def cvt_tf32(x: Any) -> Any:
    return Int32(cute.arch.cvt_f32_tf32(x, loc=here()))


def _whole_words_only(call: Call) -> str | None:
    fmt = call.modifiers["fmt"]
    if fmt == "e2m1x2":
        return "CuTe converts 4-bit tensors a whole word at a time"
    if _ELEMENTS[fmt].width == 8 and call.build.before("4.6"):
        return "before 4.6, CuTe converts 8-bit tensors only a whole word at a time"
    if _ELEMENTS[fmt].width == 8 and call.build.before("4.6.2"):
        return "in 4.6.0 and 4.6.1, CuTe drops or cannot compile the conversion of an 8-bit pair"
    return None


def _no_narrowing(call: Call) -> str | None:
    fmt = call.modifiers["fmt"]
    if fmt == "ue8m0x2":
        return "CuTe has no say in whether ue8m0x2 saturates: some builds do and others do not"
    if call.modifiers["satfinite"] and fmt in ("f16x2", "bf16x2"):
        return f"CuTe narrows to {fmt} only without `satfinite`"
    return _whole_words_only(call)


def _takes_bytes_apart(call: Call) -> str | None:
    if _ELEMENTS[call.modifiers["fmt"]].width == 8 and call.build.before("4.9"):
        return "before 4.9, CuTe takes the pair's bytes apart and joins them again"
    return None


@backend.implements(refuse=_no_narrowing, priority=COSTLY, because=_takes_bytes_apart)
def pack(lo: Any, hi: Any, *, fmt: str, satfinite: bool | None) -> Any:
    dtype = _ELEMENTS[fmt]
    return Int32(
        raw.recast(
            _converted(raw.to_vector((lo, hi)), Float32, dtype), Int32 if dtype.width == 16 else Uint16
        )[0]
    )


def _no_widening(call: Call) -> str | None:
    if call.modifiers["fmt"] in ("bf16x2", "ue8m0x2") and call.modifiers["to"] == "f32":
        return "widening bf16 through CuTe takes one instruction more than asm"
    return _whole_words_only(call)


@backend.implements(refuse=_no_widening)
def unpack(word: Any, *, fmt: str, to: str) -> Any:
    if fmt == "f16x2":
        return tuple(half.to(Float32, loc=here()) for half in raw.repack((word,), Float16))
    wide = _converted(raw.split(Uint16(word), _ELEMENTS[fmt]), _ELEMENTS[fmt], _ELEMENTS.get(to, Float32))
    return raw.from_vector(wide, Float32) if to == "f32" else raw.recast(wide, Int32)[0]


def _converted(pair: Any, source: Any, dtype: Any) -> Any:
    """A vector, converted as a `TensorSSA`: register tensors would make the compile several times as long."""
    return cute.TensorSSA(pair, (2,), source).to(dtype, loc=here()).ir_value()
