/* What wgmma and tcgen05 share: matrices that descriptors give, and their product. */
#include <immintrin.h>

#include "machine.h"

/* A descriptor's top three bits. Those of wgmma mean the same. */
enum { NO_SWIZZLE = 0, SWIZZLE_128_BY_32 = 1 };

Packing packing_of(Input type) {
  u32 bits = type == IN_TF32 ? 32 : type <= IN_BF16 ? 16 : 8;
  return (Packing){type, 128 / bits, bits};
}

static const f32 *values_of(Input type) {
  static const Format formats[] = {[IN_E4M3] = E4M3, [IN_E5M2] = E5M2, [IN_E2M3] = E2M3, [IN_E3M2] = E3M2, [IN_E2M1] = E2M1};
  static f32 tables[IN_S8 + 1][256];
  f32 *table = tables[type];
  if (!table[1])
    for (u32 code = 0; code < 256; code++) table[code] = type == IN_U8 ? code : type == IN_S8 ? (s8)code : decode(code, formats[type]);
  return table;
}

/* Elements of `count` words. tf32 drops the low 13 bits. */
void unpack_words(const void *words, u32 count, Packing packing, f32 *out, u32 stride) {
  const u16 *halves = words;
  switch (packing.type) {
    case IN_TF32: for (u32 i = 0; i < count; i++) out[i * stride] = (R32){((const u32 *)words)[i] & 0xffffe000}.f32; return;
    case IN_BF16: for (u32 i = 0; i < 2 * count; i++) out[i * stride] = (R32){halves[i] << 16}.f32; return;
    case IN_F16: for (u32 i = 0; i < 2 * count; i++) out[i * stride] = _cvtsh_ss(halves[i]); return;
    default: {
      const f32 *values = values_of(packing.type);
      u128 all = 0;
      memcpy(&all, words, 4 * count);
      for (u32 i = 0; i < packing.count * count / 4; i++, all >>= packing.bits)
        out[i * stride] = values[((u32)all & ((1 << packing.bits) - 1)) >> packing.shift];
    }
  }
}

static u32 field(u64 descriptor, u32 bit) { return (descriptor >> bit & 0x3fff) << 4; }

/* The bytes in a row of the swizzle's pattern. */
static u32 pitch(u64 descriptor) {
  static const u32 pitches[8] = {16, 128, 128, 0, 64, 0, 32};
  if (!pitches[descriptor >> 61]) sim_fail("the matrix descriptor %#lx has no valid swizzle.", descriptor);
  return pitches[descriptor >> 61];
}

static const u8 *piece(const Actor *actor, u32 rank, u64 descriptor, u32 offset) {
  u32 address = field(descriptor, 0) + offset, row = (address >> 7) - (descriptor >> 49 & 7);
  address ^= descriptor >> 61 == SWIZZLE_128_BY_32 ? (row & 3) << 5 : (row & (pitch(descriptor) / 16 - 1)) << 4;
  const u8 *bytes = sim_cluster(rank << RANK_SHIFT | address, 16, 16);
  touch(actor, bytes, 16, READ);
  return bytes;
}

const u8 *matrix_bytes(const Actor *actor, u32 rank, u64 descriptor, u32 row, u32 byte) {
  u32 along = descriptor >> 61 == NO_SWIZZLE ? byte / 16 * field(descriptor, 16) : byte, room = 128 - field(descriptor, 0) % 128;
  /* With an absolute leading address, what does not fit the swizzle's row lies there. */
  if (descriptor >> 52 & 1 && byte >= room) along = field(descriptor, 16) - field(descriptor, 0) + byte - room;
  return piece(actor, rank, descriptor, row / 8 * field(descriptor, 32) + row % 8 * pitch(descriptor) + along);
}

/* The same for an MN-major matrix: `byte` counts along M or N. */
static const u8 *transposed_bytes(const Actor *actor, u32 rank, u64 descriptor, u32 k, u32 byte) {
  u32 width = pitch(descriptor), height = descriptor >> 61 == SWIZZLE_128_BY_32 ? 4 : 8, plain = descriptor >> 61 == NO_SWIZZLE;
  u32 across = field(descriptor, plain ? 32 : 16), down = field(descriptor, plain ? 16 : 32);
  return piece(actor, rank, descriptor, byte / width * across + byte % width + k / height * down + k % height * width);
}

/* Unpacks `rows` rows from `first` on into a panel, where `out` is the place of the first. */
void read_matrix(const Actor *actor, u32 rank, u64 descriptor, Packing packing, int transposed, u32 first, u32 rows, f32 *out) {
  u32 count = packing.count;
  for (u32 row = 0; !transposed && row < rows; row++)
    for (u32 part = 0; part < 2 + packing.is_48_bytes_deep; part++)
      unpack_words(matrix_bytes(actor, rank, descriptor, first + row, 16 * part), 4, packing, out + part * count * MAX_ROWS + row, MAX_ROWS);
  for (u32 k = 0; transposed && k < 2 * count; k++)
    for (u32 row = first / count * count; row < first + rows; row += count) {
      f32 values[32];
      unpack_words(transposed_bytes(actor, rank, descriptor, k, row / count * 16), 4, packing, values, 1);
      for (u32 i = 0; i < count; i++)
        if (row + i - first < rows) out[k * MAX_ROWS + row + i - first] = values[i];
    }
}

void multiply_panels(const f32 *a, const f32 *b, u32 depth, u32 columns, f32 sums[16][MAX_ROWS]) {
  for (u32 n = 0; n < columns; n += 8)
    for (u32 top = 0; top < 16; top += 8) {
      __m256 rows[8] = {0};
      for (u32 k = 0; k < depth; k++)
        for (u32 row = 0; row < 8; row++)
          rows[row] = _mm256_fmadd_ps(_mm256_set1_ps(a[k * MAX_ROWS + top + row]), _mm256_loadu_ps(b + k * MAX_ROWS + n), rows[row]);
      for (u32 row = 0; row < 8; row++) _mm256_storeu_ps(&sums[top + row][n], rows[row]);
    }
}

/* One instruction's sum of products of bytes is exact in a float. */
u32 add_integer(s32 addend, f32 sum, int saturates) {
  s64 total = (s64)addend + (s64)sum;
  return !saturates || total == (s32)total ? total : total < 0 ? 0x80000000 : 0x7fffffff;
}
