"""Conversions to and from e2m1 and ue8m0, on the bits of the numbers."""

import struct
from typing import Any

import cutlass
from cutlass import Float32, Int32

from cula_core import inline_ptx
from cula_core.plugin import raw

_MAGNITUDE, _INFINITY = 0x7FFFFFFF, 0x7F800000
_E2M1_MIDPOINTS = struct.unpack("7i", struct.pack("7f", 0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5.0))
_E2M1_AS_F16 = (0x3E3C3800, 0x46444240)
"""The upper bytes of 0, 0.5, 1, 1.5, 2, 3, 4 and 6. The lower bytes are zero."""


def pack(
    lo: Float32, hi: Float32, *, fmt: str, rnd: str = "rn", satfinite: bool | None = None, relu: bool = False
) -> Int32:
    low, high = (raw.reinterpret(each, Int32) for each in (lo, hi))
    if fmt == "e2m1x2":
        return _to_e2m1(low, relu) | _to_e2m1(high, relu) << 4
    return _to_ue8m0(low, rnd, satfinite) | _to_ue8m0(high, rnd, satfinite) << 8


def unpack(word: Int32, *, fmt: str, to: str = "f32", relu: bool = False) -> Any:
    if fmt == "ue8m0x2":
        low, high = ue8m0_to_bf16(word & 0xFF), ue8m0_to_bf16(word >> 8 & 0xFF)
        return raw.repack((low << 16, high << 16), Float32) if to == "f32" else low | high << 16
    if relu:
        word = word & ~((word >> 3 & 0x11) * 0xF)
    halves = e2m1x2_to_f16x2(word)
    if to != "f32":
        return halves
    return tuple(Float32(half) for half in raw.repack((halves,), cutlass.Float16))


def e2m1x2_to_f16x2(word: Int32) -> Int32:
    """The pair in the lowest byte."""
    selector = (word & 0x07) << 4 | (word & 0x70) << 8
    table = map(Int32, _E2M1_AS_F16)
    magnitudes = inline_ptx("prmt.b32 $0, $1, $2, $3;", *table, selector, outputs=Int32, pure=True)
    return magnitudes | (word & 0x08) << 12 | (word & 0x80) << 24


def ue8m0_to_bf16(code: Int32) -> Int32:
    """Code 0 is 2^-127, a subnormal, and 255 is NaN."""
    return choose(code == 0, 0x0040, choose(code == 255, 0x7FFF, code << 7))


def choose(condition: cutlass.Boolean, then: Any, otherwise: Any) -> Int32:
    return Int32(cutlass.select_(condition, Int32(then), Int32(otherwise)))


def _to_e2m1(bits: Int32, relu: bool) -> Int32:
    """A tie goes to the even code. NaN becomes +6."""
    magnitude = bits & _MAGNITUDE
    code = sum(choose(magnitude > point - below % 2, 1, 0) for below, point in enumerate(_E2M1_MIDPOINTS))
    return choose((bits < 0) & (magnitude <= _INFINITY), 0 if relu else code | 8, code)


def _to_ue8m0(bits: Int32, rnd: str, satfinite: bool | None) -> Int32:
    """The sign is ignored. What is too large becomes NaN, or with `satfinite` 2^127."""
    magnitude = bits & _MAGNITUDE
    code = magnitude >> 23
    if rnd == "rp":
        code += choose((magnitude & 0x7FFFFF != 0) & (magnitude > 0x400000), 1, 0)
    return choose(magnitude > _INFINITY, 255, choose(code > 254, 254 if satfinite else 255, code))
