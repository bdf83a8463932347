"""The number formats in plain Python. A value is its bits, and None stands for bits that PTX leaves open."""

import math
import struct
from dataclasses import dataclass
from fractions import Fraction

from cutlass import BFloat16, Boolean, Float16, Float32, Float64


@dataclass(frozen=True)
class Format:
    exponent: int
    fraction: int

    @property
    def sign(self):
        return 1 << self.exponent + self.fraction

    @property
    def infinity(self):
        return self.sign - (1 << self.fraction)

    @property
    def least(self):
        """The exponent of the smallest subnormal."""
        return 2 - (1 << self.exponent - 1) - self.fraction

    def value(self, bits):
        scale, digits = divmod(bits % self.sign, 1 << self.fraction)
        if scale == (1 << self.exponent) - 1:
            size = math.nan if digits else math.inf
        else:
            size = math.ldexp(digits + (bool(scale) << self.fraction), self.least + max(scale - 1, 0))
        return -size if bits & self.sign else size

    def bits(self, number):
        """Round a float or a fraction to nearest, ties to even. The bits of a NaN are open."""
        if number != number:
            return None
        sign = self.sign * (number < 0 or (number == 0 and math.copysign(1, number) < 0))
        if number == 0 or abs(number) == math.inf:
            return sign | self.infinity * (number != 0)
        size = abs(Fraction(number))
        power = size.numerator.bit_length() - size.denominator.bit_length()
        power -= size < Fraction(2) ** power
        unit = max(power - self.fraction, self.least)
        return sign | min(
            (unit - self.least << self.fraction) + round(size / Fraction(2) ** unit), self.infinity
        )

    def fma(self, a, b, c):
        x, y, z = map(self.value, (a, b, c))
        if not all(map(math.isfinite, (x, y, z))):
            return self.bits(x * y + z if not (math.isfinite(x) and math.isfinite(y)) else z)
        exact = Fraction(x) * Fraction(y) + Fraction(z)
        return self.bits(exact or (x * y + z if x * y == 0 else 0.0))

    def extremum(self, pick, a, b):
        """-0 is below +0, and a NaN is passed over."""
        numbers = [bits for bits in (a, b) if not math.isnan(self.value(bits))]
        return pick(numbers, key=lambda bits: (self.value(bits), not bits & self.sign), default=None)

    def edges(self):
        one = self.bits(1.0)
        sizes = (
            0,
            1,
            (1 << self.fraction) - 1,
            1 << self.fraction,
            one - 1,
            one,
            self.infinity - 1,
            self.infinity,
        )
        return [*sizes, *(size | self.sign for size in sizes), self.infinity | 1 << self.fraction - 1]


F16, BF16, F32, F64, E5M2 = Format(5, 10), Format(8, 7), Format(8, 23), Format(11, 52), Format(5, 2)
FORMATS = {Float16: F16, BFloat16: BF16, Float32: F32, Float64: F64}


def signed(bits, width=32):
    return bits - (bits >> width - 1 << width)


def number(bits, dtype):
    """The Python number that `bits` stand for."""
    if dtype in FORMATS:
        return FORMATS[dtype].value(bits)
    return bool(bits) if dtype is Boolean else signed(bits, dtype.width) if dtype.signed else bits


def edges(dtype):
    """The values at which code for `dtype` goes wrong."""
    if dtype in FORMATS:
        return FORMATS[dtype].edges()
    top = 1 << dtype.width
    return sorted({value % top for value in (0, 1, 2, -1, -2, top // 2, top // 2 - 1, top // 2 + 1, 0x5A5A)})


def halves(word):
    return word & 0xFFFF, word >> 16


def joined(low, high, width=16):
    return None if None in (low, high) else low | high << width


def single(value):
    return struct.unpack("<I", struct.pack("<f", value))[0]
