/* tcgen05's MMAs and copies, on one block or a pair. Those that are issued in a known order run in that order. */
#include "machine.h"

enum { BUFFERS = 5 };

/* What the collector's buffers hold: B's four, and then A's. */
PER_CLUSTER static u64 collected[MAX_BLOCKS][BUFFERS];

static void clear(void) { memset(collected, 255, sizeof collected); }
AT_CLUSTER_START(clear);

/* The fields of an instruction descriptor. */
typedef struct {
  Packing a, b;
  u32 rows, columns, depth, d_type, saturates, negates, transpose_a, transpose_b, a_scale_byte, b_scale_byte;
  Format scale_type;
} Description;

enum { D_F16, D_F32, D_S32 };

static Packing input(const Product *p, u32 code, int in_tmem) {
  static const Input narrow[] = {IN_E4M3, IN_E5M2, 0, IN_E2M3, IN_E3M2, IN_E2M1};
  static const u32 valid[] = {[KIND_F16] = 3, [KIND_TF32] = 4, [KIND_F8F6F4] = 0x3b, [KIND_I8] = 3, [KIND_MXF8F6F4] = 0x3b, 2, 2};
  if (!(valid[p->kind] >> code & 1)) sim_fail("a type in the instruction descriptor %#x does not suit the MMA's kind.", p->shape);
  if (p->kind >= KIND_MXF4) return (Packing){IN_E2M1, 32, 4, .is_48_bytes_deep = p->shape >> 31};
  Packing packing = packing_of(p->kind <= KIND_TF32 ? IN_F16 + code : p->kind == KIND_I8 ? IN_U8 + code : narrow[code]);
  if (in_tmem) packing.shift = packing.type == IN_E2M1 ? 2 : 0;
  else if (code >= 3) packing.bits = packing.type == IN_E2M1 ? 4 : 6;
  return packing;
}

static Description describe(const Product *p) {
  u32 bits = p->shape;
  u32 b_type = bits >> 10 & (p->kind >= KIND_MXF4 ? 3 : 7); /* the third bit is then the version of sparsity */
  Description d = {input(p, bits >> 7 & 7, p->a_in_tmem), input(p, b_type, 0), (bits >> 24 & 31) * 16 / p->blocks,
                   (bits >> 17 & 63) * 8, .d_type = p->block ? D_F32 : bits >> 4 & 3, bits >> 3 & 1, (bits >> 13 ^ bits >> 14) & 1,
                   bits >> 15 & 1, bits >> 16 & 1, bits >> 29 & 3, bits >> 4 & 3, bits >> 23 & 1 ? UE8M0 : E4M3};
  d.depth = (2 + d.a.is_48_bytes_deep) * d.a.count;
  if (bits & 4 || (d.depth == 96 && p->a_in_tmem)) fail(NOT_MODELLED, "a sparse MMA, or one that is 96 deep with A in tensor memory");
  int rows_fit = d.rows == 128 || d.rows == 64 || (d.rows == 32 && p->stationary);
  if (!rows_fit || !d.columns || d.columns > 256 || d.columns % (p->stationary ? 64 : 8 * p->blocks) ||
      (p->kind == KIND_I8 ? d.d_type != D_S32 : d.d_type > D_F32) || (p->a_in_tmem && d.transpose_a))
    sim_fail("the instruction descriptor %#x has a shape or an accumulator that this MMA cannot have.", bits);
  if (p->block && (d.a_scale_byte | d.b_scale_byte) % (d.depth == 96 ? 32 / p->block : d.depth / p->block))
    sim_fail("the instruction descriptor %#x starts its scale factors at a byte that is not aligned.", bits);
  return d;
}

static u64 checked_descriptor(u64 descriptor) {
  if (descriptor >> 52 & 1 && descriptor >> 61 != 2) sim_fail("an absolute leading address needs the swizzle of 128 bytes.");
  if ((descriptor >> 46 & 7) != 1) sim_fail("bits 46 to 48 of the matrix descriptor %#lx are not 1.", descriptor);
  return descriptor;
}

static u32 first_rank(u32 blocks) {
  if (blocks == 2 && (sim_thread->rank | 1) >= sim_blocks) sim_fail("cta_group::2 needs a pair of blocks in a cluster.");
  return sim_thread->rank & -blocks;
}

static Actor issue(void) {
  u32 agent = queue_of(SELF, TENSOR_CORE);
  Actor actor = async_actor(SELF, agent, ASYNC_PROXY | PIPELINED);
  actor.queues = actor.group, actor.follows = actor.lanes;
  return actor;
}

/* The mask has one part for each part of N, which is runs of zeros and of ones in turn. */
static void zero_columns(u64 mask, const Description *d, Panel b) {
  u32 zeroed = (mask >> 40 & 255) + 1, used = (mask >> 48 & 255) + 1, width = d->columns * d->rows / 128;
  for (u32 n = 0; mask >> 39 & 1 && n < d->columns; n++) {
    u32 part = n / width, at = (n % width + (mask >> 8 * part & 255)) % (zeroed + used);
    if (mask >> (32 + part) & 1 ? at < zeroed : at >= used)
      for (u32 k = 0; k < d->depth; k++) b[k][n] = 0;
  }
}

/* Copies `count` rows of a panel, times their scale factors. Each quarter of the lanes has its own copy of those, in
 * which row r has lane r % 32 of column r / 32. Factors past the fourth byte go on 4 columns later for each 128 rows. */
static void scale(const Actor *actor, u32 rank, const Product *p, const Description *d, u32 address, u32 byte, u32 rows,
                  u32 first, u32 count, const f32 *from, f32 *to) {
  for (u32 row = first, lanes; row < first + count; row += lanes) {
    lanes = first + count - row < 16 ? first + count - row : 16;
    const u32 *cells = 0;
    for (u32 k = 0, at = byte; k < d->depth; k += p->block, at++) {
      u32 column = row / 32 + at / 4 * (rows > 128 ? 8 : 4);
      if (!cells || at % 4 == 0) cells = tmem_cells(actor, rank, address + (row % 32 << 16) + column, lanes, 1, READ);
      for (u32 lane = 0, i = row - first; lane < lanes; lane++, i++) {
        f32 factor = decode(cells[lane * COLUMNS] >> at % 4 * 8 & (d->scale_type == UE8M0 ? 255 : 127), d->scale_type);
        for (u32 j = k; j < k + p->block; j++) to[j * MAX_ROWS + i] = from[j * MAX_ROWS + i] * factor;
      }
    }
  }
}

static void accumulate(const Product *p, const Description *d, R32 *cells, const f32 *sums, u32 columns) {
  f32 sign = d->negates ? -1 : 1, factor = 1.0f / (1 << p->d_shift);
  if (d->d_type == D_F32)
    for (u32 n = 0; n < columns; n++) cells[n].f32 = (p->accumulates ? factor * cells[n].f32 : 0) + sign * sums[n];
  else
    for (u32 n = 0; n < columns; n++)
      cells[n].u32 = d->d_type == D_S32 ? add_integer(p->accumulates ? cells[n].s32 : 0, sums[n], d->saturates)
                                        : encode((p->accumulates ? factor * decode(cells[n].u16, F16) : 0) + sign * sums[n], F16, RN, 0);
}

/* Multiplies for 16 lanes of a block. With 64 rows, a plain MMA on one block uses half of each quarter of the lanes.
 * Otherwise a block's rows repeat down the lanes, each time for the next part of N. */
static void multiply_lanes(const Actor *actor, u32 rank, const Product *p, const Description *d, u32 lane, Panel b) {
  static Panel a, scaled;
  static f32 sums[16][MAX_ROWS];
  int sparse = d->rows == 64 && p->blocks == 1 && !p->stationary;
  if (sparse && lane % 32) return;
  u32 row = sparse ? lane / 2 : lane % d->rows, columns = sparse ? d->columns : d->columns * d->rows / 128;
  const f32 *part = &b[0][sparse ? 0 : lane / d->rows * columns];
  if (p->a_in_tmem) {
    const u32 *cells = tmem_cells(actor, rank, p->a + (lane << 16), 16, 8, READ);
    for (u32 i = 0; i < 32; i++) unpack_words(cells + i / 2 * COLUMNS + i % 2 * 4, 4, d->a, &a[i % 2 * d->a.count][i / 2], MAX_ROWS);
  } else read_matrix(actor, rank, checked_descriptor(p->a), d->a, d->transpose_a, row, 16, a[0]);
  if (p->block) {
    /* The addresses may repeat the factors' first byte in their top bits. */
    u32 quarter = lane / 32 * 32 << 16;
    scale(actor, rank, p, d, (p->a_scales & 0x3fffffff) + quarter, d->a_scale_byte, d->rows, row, 16, a[0], a[0]);
    if (lane % 32 == 0) scale(actor, rank, p, d, (p->b_scales & 0x3fffffff) + quarter, d->b_scale_byte, columns, 0, columns, part, scaled[0]);
    part = scaled[0];
  }
  multiply_panels(a[0], part, d->depth, columns, sums);
  u32 first = lane + (p->d >> 16), enabled = (u16)~(p->disabled[rank % p->blocks * 4 + first / 32 % 4] >> first % 32);
  R32 *cells = enabled == 0xffff ? (R32 *)tmem_cells(actor, rank, p->d + (lane << 16), 16, columns, WRITE) : 0;
  EACH_LANE(i, enabled)
    accumulate(p, d, cells ? cells + i * COLUMNS : (R32 *)tmem_cells(actor, rank, p->d + ((lane + i) << 16), 1, columns, WRITE),
               sums[i], columns);
}

/* Each block of a pair holds its own rows of A and D, and half of B. */
void sim_tcgen05_multiply(const Product *p) {
  static Panel b;
  Description d = describe(p);
  u32 first = first_rank(p->blocks), share = d.columns / p->blocks;
  Actor actor = issue();
  for (u32 i = 0; i < p->blocks; i++)
    read_matrix(&actor, first + i, checked_descriptor(p->b), d.b, d.transpose_b, p->zero_columns >> 56 & 63, share, &b[0][i * share]);
  zero_columns(p->zero_columns, &d, b);
  for (u32 rank = first; rank < first + p->blocks; rank++)
    for (u32 lane = 0; lane < LANES; lane += 16) multiply_lanes(&actor, rank, p, &d, lane, b);
  drop(&actor.clock);
}

/* Four rows go one to each quarter of the lanes. Otherwise each quarter takes 32, and `spread` says which, in two bits
 * for each. Elements of fewer `bits` than 8 are widened to bytes. */
void sim_tcgen05_copy(u32 target, u64 source, u32 blocks, u32 rows, u32 bytes, u32 spread, u32 bits) {
  u32 first = first_rank(blocks), lanes = rows == 4 ? 1 : 32;
  Actor actor = issue();
  for (u32 rank = first; rank < first + blocks; rank++)
    for (u32 quarter = 0; quarter < 4; quarter++) {
      u32 *cells = tmem_cells(&actor, rank, target + (32 * quarter << 16), lanes, bytes / 4, WRITE);
      for (u32 lane = 0; lane < lanes; lane++)
        for (u32 byte = 0; byte < bytes; byte += 16) {
          u128 all;
          memcpy(&all, matrix_bytes(&actor, rank, checked_descriptor(source), (spread >> 2 * quarter & 3) * lanes + lane, byte), 16);
          for (u32 i = 0; i < 16; i++, all >>= bits)
            ((u8 *)(cells + lane * COLUMNS))[byte + i] = ((u32)all & ((1 << bits) - 1)) << (bits == 4 ? 2 : 0);
        }
    }
  drop(&actor.clock);
}

void sim_tcgen05_collect(u32 buffer, u64 matrix, int reads, int keeps) {
  u64 *held = &collected[sim_thread->rank][buffer];
  if (reads && *held != matrix) sim_fail("the collector's buffer does not hold this matrix. Fill it first.");
  *held = keeps ? matrix : ~0ul;
}

void sim_tcgen05_commit(void *barrier, u32 multicast) {
  u32 agent = queue_of(SELF, TENSOR_CORE);
  EACH_LANE(rank, multicast ?: 1u << rank_of(barrier))
    complete_on(in_block(barrier, rank), agent, ticks[agent], 1, 0, RELEASES | SCOPE_CLUSTER);
}
