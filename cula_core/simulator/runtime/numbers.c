/* Number formats, and scalar operations that C lacks. */
#include <fenv.h>
#include <math.h>

#include "simulator.h"

/* `largest` is the code of the largest finite value. A format with no infinity or no NaN has 0 there. */
static const struct { int exponent, mantissa, shift; u32 largest, infinity, nan; } formats[] = {
    [F16] = {5, 10, 0, 0x7bff, 0x7c00, 0x7fff},
    [BF16] = {8, 7, 0, 0x7f7f, 0x7f80, 0x7fff},
    [TF32] = {8, 10, 13, 0x3fbff, 0x3fc00, 0x3ffff},
    [E4M3] = {4, 3, 0, 0x7e, 0, 0x7f},
    [E5M2] = {5, 2, 0, 0x7b, 0x7c, 0x7f},
    [E2M3] = {2, 3, 0, 0x1f},
    [E3M2] = {3, 2, 0, 0x1f},
    [E2M1] = {2, 1, 0, 0x7},
    [F32] = {8, 23, 0, 0x7f7fffff, 0x7f800000, 0x7fffffff},
};

static inline f64 power_of_two(int exponent) { return (R64){(u64)(exponent + 1023) << 52}.f64; }
static inline int least_exponent(Format format) { return 2 - (1 << (formats[format].exponent - 1)); }

f64 decode(u32 bits, Format format) {
  if (format == UE8M0) return bits == 255 ? NAN : power_of_two((int)bits - 127);
  int mantissa = formats[format].mantissa, sign_bit = formats[format].exponent + mantissa;
  bits >>= formats[format].shift;
  u32 code = bits & ((1u << sign_bit) - 1), field = code >> mantissa, above = field ? field - 1 : 0;
  f64 size = (code - (above << mantissa)) * power_of_two(least_exponent(format) + above - mantissa);
  if (code > formats[format].largest) size = code == formats[format].infinity ? INFINITY : NAN;
  return bits >> sign_bit & 1 ? -size : size;
}

static u32 encode_scale(f64 x, Rounding rounding, u32 flags) {
  if (isnan(x)) return 255;
  x = fabs(x);
  int exponent = x <= 0x1p-127 ? -127 : isinf(x) ? 128 : ilogb(x) + (rounding == RP && x > power_of_two(ilogb(x)));
  return exponent < 128 ? exponent + 127 : flags & SATFINITE ? 254 : 255;
}

u32 encode(f64 x, Format format, Rounding rounding, u32 flags) {
  if (format == UE8M0) return encode_scale(x, rounding, flags);
  __auto_type f = formats[format];
  if (isnan(x)) return (f.nan ?: f.largest) << f.shift;
  u32 negative = signbit(x) != 0;
  int least = least_exponent(format), exponent = (int)((R64){.f64 = x}.u64 >> 52 & 2047) - 1023;
  int outward = rounding == (negative ? RM : RP), inward = !outward && rounding != RN;
  u64 code = f.largest + 1ul;
  if (exponent < 200) {
    exponent = exponent < least ? least : exponent;
    f64 steps = fabs(x) * power_of_two(f.mantissa - exponent);
    steps = outward ? ceil(steps) : inward ? floor(steps) : rint(steps);
    code = ((u64)(exponent - least) << f.mantissa) + (u64)steps;
  }
  if (code > f.largest) code = flags & SATFINITE || (inward && !isinf(x)) ? f.largest : f.infinity;
  if (flags & FTZ && fabs(x) < power_of_two(least) * (1 - power_of_two(-f.mantissa - 2))) code = 0; /* see flush_exact */
  return (code | negative << (f.exponent + f.mantissa)) << f.shift;
}

/* `x` among the values of a half format: further from zero if the bits that it loses and `noise` add up to a carry. */
f64 round_by_noise(f64 x, u32 noise, Format format) {
  if (!isfinite(x) || !x) return x;
  int lost = 23 - formats[format].mantissa, least = least_exponent(format);
  f64 step = power_of_two((ilogb(x) < least ? least : ilogb(x)) - formats[format].mantissa);
  return copysign(floor(fabs(x) / step + (noise & ((1 << lost) - 1)) * power_of_two(-lost)) * step, x);
}

u32 round_to_bf16(f32 x) {
  u32 bits = (R32){.f32 = x}.u32;
  return x != x ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

/* `cvt.rna`, which a card does on the bits: a NaN only loses its low ones. */
u32 round_to_tf32(f32 x, u32 flags) {
  R32 result = {((R32){.f32 = x}.u32 + (isfinite(x) ? 0x1000 : 0)) & 0xffffe000};
  return flags & SATFINITE && !isfinite(result.f32) ? result.u32 - 0x2000 : result.u32;
}

/* An integer as a double that rounds to a narrow format as the integer would: lost bits leave the last one set. */
f64 sticky_double(s128 x) { return x == (s128)(f64)x ? x : (x & ~(s128)0xfff) | 0x800; }

void set_rounding(Rounding rounding) {
  fesetround((int[]){[RN] = FE_TONEAREST, [RM] = FE_DOWNWARD, [RP] = FE_UPWARD, [RZ] = FE_TOWARDZERO}[rounding]);
}

/* A card's fp32 arithmetic has one NaN, and it is positive. The CPU's is negative, or keeps an operand's bits. */
f32 canonical(f32 x) { return x == x ? x : (R32){0x7fffffff}.f32; }

f32 flush(f32 x) { return fabsf(x) < 0x1p-126f ? copysignf(0, x) : x; }
f32 flush_result(f32 x) { return canonical(flush(x)); }

/* A result counts as subnormal if it would be one after rounding to all 24 bits, although fewer might round it up. */
static f32 flush_exact(f32 rounded, f64 exact) {
  return fabsf((f32)(exact * 0x1p24)) < 0x1p-102f ? copysignf(0, rounded) : canonical(rounded);
}

f32 multiply_flushed(f32 a, f32 b) { return flush_exact(a * b, (f64)a * b); }
f32 divide_flushed(f32 a, f32 b) { return flush_exact(a / b, (f64)a / b); }
f32 fma_flushed(f32 a, f32 b, f32 c) { return flush_exact(fmaf(a, b, c), fma(a, b, c)); }

/* `div.approx` multiplies by a reciprocal, which is zero where it would be subnormal. */
f32 divisor(f32 x) { return fabsf(x) > 0x1p126f ? copysignf(INFINITY, x) : x; }

/* `sin` and `cos` first count turns in fp32, toward zero, so a large angle loses its low bits. */
f64 reduced_angle(f32 x) {
  f64 turns = (R64){(R64){.f64 = x * 0x1.45f306p-3}.u64 >> 29 << 29}.f64;
  return 2 * M_PI * (turns - trunc(turns));
}

/* The approximations of fp64 that flush read and write only the upper 32 bits. */
f64 upper_word(f64 x) { return (R64){(R64){.f64 = x}.u64 >> 32 << 32}.f64; }

f64 flush_in(f64 x, Format format) {
  return fabs(x) < (format == F64 ? 0x1p-1022 : power_of_two(least_exponent(format))) ? copysign(0, x) : x;
}
f64 saturate(f64 x) { return x > 1 ? 1 : x > 0 ? x : 0; }
f64 relu(f64 x) { return x <= 0 ? 0 : x; }

/* `min` and `max`. -0 is less than +0. */
f64 extreme(f64 a, f64 b, u32 options) {
  int negative = !signbit(a) != !signbit(b);
  if (options & ABS_) a = fabs(a), b = fabs(b);
  if (options & NAN_ ? isnan(a) || isnan(b) : isnan(a) && isnan(b)) return (R64){0x7fffffffe0000000}.f64;
  int less = a < b || (a == b && signbit(a));
  f64 result = isnan(a) ? b : isnan(b) ? a : less == ((options & 15) == MIN) ? a : b;
  return options & XORSIGN_ && negative ? -result : result;
}

static s128 combine_integers(s128 a, s128 b, u32 operation) {
  switch (operation) {
    case ADD: return a + b;
    case MIN: return a < b ? a : b;
    case MAX: return a > b ? a : b;
    case AND: return a & b;
    case OR: return a | b;
    case XOR: return a ^ b;
    case INC: return a >= b ? 0 : a + 1;
    case DEC: return a == 0 || a > b ? b : a - 1;
    default: return b;
  }
}

static f64 combine_floats(f64 a, f64 b, u32 operation) { return operation == ADD ? a + b : extreme(a, b, operation); }

/* `target = target op source`, by elements. With `flushes`, fp32 subnormals count as zero, as in global atomics. */
void reduce(void *target, const void *source, u32 size, Reduction reduction, int flushes) {
  u32 operation = reduction.operation;
#define EACH(type, value) \
  for (u32 i = 0; i < size / sizeof(type); i++) { \
    type a = ((type *)target)[i], b = ((const type *)source)[i]; \
    ((type *)target)[i] = value; \
  } \
  return
  switch (reduction.format) {
    case U16: EACH(u16, combine_integers(a, b, operation));
    case U32: EACH(u32, combine_integers(a, b, operation));
    case S32: EACH(s32, combine_integers(a, b, operation));
    case U64: EACH(u64, combine_integers(a, b, operation));
    case S64: EACH(s64, combine_integers(a, b, operation));
    case F64: EACH(f64, combine_floats(a, b, operation));
    case F32: EACH(f32, canonical(flushes ? flush(combine_floats(flush(a), flush(b), operation)) : combine_floats(a, b, operation)));
    default: {
      Format half = reduction.format;
      EACH(u16, encode(combine_floats(decode(a, half), decode(b, half), operation), half, RN, 0));
    }
  }
}

u32 lop3(u32 a, u32 b, u32 c, u32 table) {
  u32 result = 0;
  for (int row = 0; row < 8; row++)
    if (table >> row & 1) result |= (row & 4 ? a : ~a) & (row & 2 ? b : ~b) & (row & 1 ? c : ~c);
  return result;
}

u32 permute(u32 a, u32 b, u32 selector) {
  u32 result = 0;
  for (int i = 0; i < 4; i++, selector >>= 4) {
    s8 byte = ((u64)b << 32 | a) >> 8 * (selector & 7);
    result |= (u32)(u8)(selector & 8 ? byte >> 7 : byte) << 8 * i;
  }
  return result;
}

u64 reverse_bits(u64 x) {
  u64 result = 0;
  for (int i = 0; i < 64; i++) result = result << 1 | (x >> i & 1);
  return result;
}

u32 nth_set_bit(u32 mask, u32 base, s32 offset) {
  if (!offset) return base < 32 && mask >> base & 1 ? base : -1;
  for (s32 step = offset > 0 ? 1 : -1; base < 32; base += step)
    if (mask >> base & 1 && !(offset -= step)) return base;
  return -1;
}

static u64 low_bits(u32 count) { return count < 64 ? (1ul << count) - 1 : ~0ul; }

u64 extract_field(u64 x, u32 start, u32 length, int is_signed) {
  if (!length) return 0;
  u64 field = (is_signed ? (s128)(s64)x : (s128)x) >> (start < 64 ? start : 64) & low_bits(length);
  return is_signed && length < 64 && field >> (length - 1) ? field | ~low_bits(length) : field;
}

u64 insert_field(u64 field, u64 into, u32 start, u32 length) {
  return start < 64 ? (into & ~(low_bits(length) << start)) | (field & low_bits(length)) << start : into;
}

/* a * b + c for halves, whose product is exact. An inexact sum gets an odd last bit, so that rounding it again is right. */
f64 sticky_fma(f64 a, f64 b, f64 c) {
  f64 product = a * b, sum = product + c, of_c = sum - product;
  f64 lost = (product - (sum - of_c)) + (c - of_c);
  union { f64 value; u64 bits; } result = {sum};
  if (__builtin_isfinite(sum) && lost != 0 && !(result.bits & 1)) result.bits += (lost > 0) == (sum > 0) ? 1 : -1;
  return result.value;
}
