/* mma.sync and its fragments. instructions/warp_matrix.py gives the order of each lane's words. */
#include <immintrin.h>

#include "simulator.h"

/* The elements of a register, `stride` floats apart. Returns their number. tf32 drops the low 13 bits. */
static inline int unpack(u32 word, Format format, f32 *out, int stride) {
  switch (format) {
    case TF32: out[0] = (R32){word & 0xffffe000}.f32; return 1;
    case BF16: out[0] = (R32){word << 16}.f32, out[stride] = (R32){word & 0xffff0000}.f32; return 2;
    case F16: out[0] = _cvtsh_ss(word), out[stride] = _cvtsh_ss(word >> 16); return 2;
    default:
      for (int i = 0; i < 4; i++) out[i * stride] = decode(word >> 8 * i & 255, format);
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

static inline void transfer(u32 **lanes, int store) {
  u32 count = lanes[0][5], transposed = lanes[0][6];
  for (u32 matrix = 0; matrix < count; matrix++)
    for (int row = 0; row < 8; row++) {
      u16 *elements = sim_shared(lanes[8 * matrix + row][4], 16, 16);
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

void warp_movmatrix(u32 **lanes, u32 members) {
  u16 matrix[8][8];
  for (int lane = 0; lane < 32; lane++) memcpy(&matrix[lane / 4][lane % 4 * 2], lanes[lane], 4);
  for (int lane = 0; lane < 32; lane++)
    lanes[lane][0] = matrix[lane % 4 * 2][lane / 4] | (u32)matrix[lane % 4 * 2 + 1][lane / 4] << 16;
}
