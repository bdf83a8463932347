"""Conversions through Primitives."""

from typing import Any

from cutlass import Int32

from cula_backends.primitives._common import backend, member, prims, vector
from cula_core.plugin import Call, here, raw, targets

backend.declines("unpack", because="Primitives do not widen a packed pair to Float32")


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


def _fails_on_ampere(call: Call) -> str | None:
    return "NVVM cannot compile cvt_packfloat_f32 before sm_89" if call.arch not in targets.SM89_UP else None


@backend.implements(refuse=_fails_on_ampere)
def pack(lo: Any, hi: Any, *, fmt: str) -> Any:
    to = member("CVTPackFloat", fmt)
    return Int32(prims.cvt_packfloat_f32(hi, lo, Int32(0), to, rnd=prims.FPRoundingMode.RN, loc=here()))
