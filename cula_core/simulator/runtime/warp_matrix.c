/* mma.sync and its fragments. instructions/warp_matrix.py gives the order of each lane's words. */
#include <immintrin.h>

#include "simulator.h"

/* An element in a byte of its own. e2m1 lies in bits 2 to 5, and a 6-bit one in the lowest bits. */
static inline f32 from_byte(u8 byte, Format format) {
  return decode(format == E2M1 ? byte >> 2 & 15 : format == E2M3 || format == E3M2 ? byte & 63 : byte, format);
}

/* The elements of a register, `stride` floats apart. Returns their number. tf32 drops the low 13 bits. */
static inline int unpack(u32 word, Format format, f32 *out, int stride) {
  switch (format) {
    case TF32: out[0] = (R32){word & 0xffffe000}.f32; return 1;
    case BF16: out[0] = (R32){word << 16}.f32, out[stride] = (R32){word & 0xffff0000}.f32; return 2;
    case F16: out[0] = _cvtsh_ss(word), out[stride] = _cvtsh_ss(word >> 16); return 2;
    default:
      for (int i = 0; i < 4; i++) out[i * stride] = from_byte(word >> 8 * i, format);
      return 4;
  }
}

void warp_mma(u32 **lanes, u32 members) {
  u32 forms = lanes[0][12], depth = lanes[0][13];
  Format a_format = forms & 255, b_format = forms >> 8 & 255, addend = forms >> 16 & 255, result = forms >> 24;
  int packed = a_format == TF32 ? 1 : a_format == F16 || a_format == BF16 ? 2 : 4;
  _Alignas(32) f32 a[16][32], b[32][8], c[16][8];
  for (int lane = 0; lane < 32; lane++) {
    u32 *v = lanes[lane];
    int group = lane / 4, member = lane % 4;
    for (int step = 0; step < depth; step++) {
      int k = (4 * step + member) * packed;
      unpack(v[4 + 2 * step], a_format, &a[group][k], 1);
      unpack(v[5 + 2 * step], a_format, &a[group + 8][k], 1);
      unpack(v[8 + step], b_format, &b[k][group], 8);
    }
    for (int half = 0; half < 2; half++) {
      f32 *pair = &c[group + 8 * half][2 * member];
      if (addend == F16) unpack(v[half], F16, pair, 1);
      else memcpy(pair, v + 2 * half, 8);
    }
  }
  for (int top = 0; top < 16; top += 8) {
    __m256 sums[8] = {0};
    for (int k = 0; k < 4 * depth * packed; k++)
      for (int row = 0; row < 8; row++)
        sums[row] = _mm256_fmadd_ps(_mm256_set1_ps(a[top + row][k]), _mm256_load_ps(b[k]), sums[row]);
    for (int row = 0; row < 8; row++) *(__m256 *)c[top + row] += sums[row];
  }
  for (int lane = 0; lane < 32; lane++)
    for (int half = 0; half < 2; half++) {
      f32 *pair = &c[lane / 4 + 8 * half][lane % 4 * 2];
      if (result == F16) lanes[lane][half] = encode(pair[0], F16, RN, 0) | encode(pair[1], F16, RN, 0) << 16;
      else memcpy(lanes[lane] + 2 * half, pair, 8);
    }
}

/* The bits of element `k` of a row of A and of a column of B, where a word holds `packed` elements. */
static u32 of_row(u32 **lanes, int row, int k, int packed) {
  return lanes[row % 8 * 4 + k / packed % 4][4 + k / packed / 4 * 2 + row / 8] >> k % packed * (32 / packed);
}

static u32 of_column(u32 **lanes, int column, int k, int packed) {
  return lanes[column * 4 + k / packed % 4][8 + k / packed / 4] >> k % packed * (32 / packed);
}

#define EACH_SUM(sum, row, column) \
  for (int row = 0; row < 16; row++) \
    for (u32 column = 0, *sum; column < 8 && (sum = &lanes[row % 8 * 4 + column / 2][row / 8 * 2 + column % 2]); column++)

void warp_mma_bytes(u32 **lanes, u32 members) {
  u32 a_signed = lanes[0][12], b_signed = lanes[0][13], depth = lanes[0][14], saturates = lanes[0][15];
  EACH_SUM(sum, row, column) {
    s64 total = (s32)*sum;
    for (int k = 0; k < 16 * depth; k++) {
      u8 a = of_row(lanes, row, k, 4), b = of_column(lanes, column, k, 4);
      total += (a_signed ? (s8)a : a) * (b_signed ? (s8)b : b);
    }
    *sum = !saturates || total == (s32)total ? total : total < 0 ? 0x80000000 : 0x7fffffff;
  }
}

/* After the number of groups of 8 rows and that of steps of 4 in depth, a lane has its doubles of the sums, A and B. */
void warp_mma_doubles(u32 **lanes, u32 members) {
  u32 halves = lanes[0][0], steps = lanes[0][1], a = 1 + 2 * halves, b = a + halves * steps;
  f64 **doubles = (f64 **)lanes;
  for (u32 row = 0; row < 8 * halves; row++)
    for (u32 column = 0; column < 8; column++) {
      f64 *sum = &doubles[row % 8 * 4 + column / 2][1 + row / 8 * 2 + column % 2];
      for (u32 k = 0; k < 4 * steps; k++)
        *sum = __builtin_fma(doubles[row % 8 * 4 + k % 4][a + k / 4 * halves + row / 8], doubles[column * 4 + k % 4][b + k / 4], *sum);
    }
}

void warp_mma_scaled(u32 **lanes, u32 members) {
  struct { u32 a, a_byte, a_thread, b, b_byte, b_thread, a_format, b_format, bits, format, count; } scales;
  memcpy(&scales, lanes[0] + 12, sizeof scales);
  int packed = 32 / scales.bits, depth = 8 * packed, mask = scales.format == E4M3 ? 127 : 255;
  EACH_SUM(sum, row, column) {
    u32 a_factors = lanes[row % 8 * 4 + 2 * scales.a_thread + row / 8][12] >> 8 * scales.a_byte;
    u32 b_factors = lanes[column * 4 + scales.b_thread][15] >> 8 * scales.b_byte;
    f64 total = (R32){*sum}.f32;
    for (int k = 0; k < depth; k++) {
      u32 a = of_row(lanes, row, k, packed), b = of_column(lanes, column, k, packed), shift = k * scales.count / depth * 8;
      f64 product = packed == 8 ? decode(a & 15, E2M1) * decode(b & 15, E2M1)
                                : from_byte(a, scales.a_format) * from_byte(b, scales.b_format);
      total += product * decode(a_factors >> shift & mask, scales.format) * decode(b_factors >> shift & mask, scales.format);
    }
    *sum = (R32){.f32 = total}.u32;
  }
}

static inline void transfer(u32 **lanes, int store) {
  u32 count = lanes[0][5], transposed = lanes[0][6];
  for (u32 matrix = 0; matrix < count; matrix++)
    for (int row = 0; row < 8; row++) {
      u16 *elements = sim_warp_access(sim_shared(lanes[8 * matrix + row][4], 16, 16), 16, store ? WRITE : READ);
      for (int column = 0; column < 8; column++) {
        int major = transposed ? column : row, minor = transposed ? row : column;
        u16 *held = (u16 *)&lanes[4 * major + minor / 2][matrix] + minor % 2;
        if (store) elements[column] = *held;
        else *held = elements[column];
      }
    }
}

void warp_ldmatrix(u32 **lanes, u32 members) { transfer(lanes, 0); }
void warp_stmatrix(u32 **lanes, u32 members) { transfer(lanes, 1); }

/* The shapes of 8-bit elements. A lane's words end with the number of registers, whether they are transposed, and the
 * bits that an element has in memory. */
void warp_ldmatrix_bytes(u32 **lanes, u32 members) {
  u32 count = lanes[0][5], transposed = lanes[0][6], bits = lanes[0][7];
  u8 rows[32][16];
  for (u32 row = 0; row < 8 * count; row++) {
    u128 all;
    memcpy(&all, sim_warp_access(sim_shared(lanes[row][4], 16, 16), 2 * bits, READ), 16);
    for (int i = 0; i < 16; i++, all >>= bits) rows[row][i] = (u32)all & ((1 << bits) - 1);
  }
  for (u32 lane = 0; lane < 32; lane++)
    for (u32 byte = 0; byte < 4 * count; byte++) {
      u32 word = byte / 4, along = lane % 4 * 4 + byte % 4;
      ((u8 *)lanes[lane])[byte] = transposed ? rows[word / 2 * 16 + along][word % 2 * 8 + lane / 4] : rows[8 * word + lane / 4][along];
    }
}

void warp_stmatrix_bytes(u32 **lanes, u32 members) {
  for (u32 row = 0; row < 8 * lanes[0][5]; row++) {
    u8 *bytes = sim_warp_access(sim_shared(lanes[row][4], 16, 16), 16, WRITE);
    for (u32 i = 0; i < 16; i++) bytes[i] = lanes[i % 8 * 4 + row % 8 / 2][row / 8] >> 8 * (i / 8 * 2 + row % 2);
  }
}

void warp_movmatrix(u32 **lanes, u32 members) {
  u16 matrix[8][8];
  for (int lane = 0; lane < 32; lane++) memcpy(&matrix[lane / 4][lane % 4 * 2], lanes[lane], 4);
  for (int lane = 0; lane < 32; lane++)
    lanes[lane][0] = matrix[lane % 4 * 2][lane / 4] | (u32)matrix[lane % 4 * 2 + 1][lane / 4] << 16;
}
