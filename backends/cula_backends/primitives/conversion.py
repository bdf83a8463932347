"""Conversions through Primitives."""

from typing import Any

from cutlass import BFloat16, Float16, Float32, Int32

from cula_backends.primitives._common import backend, member, prims, vector
from cula_core.plugin import Call, here, raw

_HALVES = {"f16x2": Float16, "bf16x2": BFloat16}


@backend.implements()
def bitcast(x: Any, dtype: Any) -> Any:
    elements = vector(x if isinstance(x, tuple) else (x,)).bitcast(dtype, loc=here())
    results = raw.from_vector(elements.ir_value(), dtype)
    return results if isinstance(x, tuple) else results[0]


@backend.implements()
def cvt_tf32(x: Any, *, rnd: str, satfinite: bool, relu: bool) -> Any:
    saturation = prims.SaturationMode.SATFINITE if satfinite else None
    return prims.convert_float_to_tf32(
        x, rnd=member("FPRoundingMode", rnd), sat=saturation, relu=relu or None, loc=here()
    )


@backend.implements()
def pack(lo: Any, hi: Any, *, fmt: str, rnd: str, satfinite: bool | None, relu: bool) -> Any:
    if fmt in _HALVES:  # NVVM cannot compile cvt_packfloat_f32 before sm_89
        saturation = prims.SaturationMode.SATFINITE if satfinite else None
        halves = prims.convert(
            vector((hi, lo)),
            _HALVES[fmt],
            rnd=member("FPRoundingMode", rnd),
            sat=saturation,
            relu=relu or None,
            loc=here(),
        )
        return halves.bitcast(Int32, loc=here())[0]
    return prims.cvt_packfloat_f32(
        hi,
        lo,
        Int32(0),
        member("CVTPackFloat", fmt),
        rnd=member("FPRoundingMode", rnd),
        sat=prims.SaturationModeKind.SATFINITE if satfinite else None,
        relu=relu or None,
        loc=here(),
    )


def _no_widening(call: Call) -> str | None:
    if call.modifiers["fmt"] in _HALVES:
        return "Primitives do not widen a 16-bit pair to Float32"
    return None


@backend.implements(refuse=_no_widening)
def unpack(word: Any, *, fmt: str, to: str, relu: bool) -> Any:
    wide = "bf16x2" if fmt == "ue8m0x2" else "f16x2"
    halves = prims.cvt_packfloat(
        word,
        Int32(0),
        member("CVTPackFloat", fmt),
        member("CVTPackFloat", wide),
        rnd=prims.FPRoundingMode.RN,
        relu=relu or None,
        loc=here(),
    )
    if to != "f32":
        return halves
    if wide == "bf16x2":
        return tuple(raw.reinterpret(bits, Float32) for bits in (halves << 16, halves & -0x10000))
    return tuple(half.to(Float32, loc=here()) for half in raw.repack((halves,), Float16))
