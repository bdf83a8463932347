/* Tiled copies through a tensor map. Its 128 bytes have the card's layout, which CuTeDSL's host code writes itself. */
#include "machine.h"

/* Extents and steps are one too small, as is the rank. A stride counts 16 bytes, and has four more bits elsewhere. */
typedef struct {
  u64 address;
  u32 im2col : 1, mark : 3, rank : 3, type : 4, interleave : 2, swizzle : 2, fills_nan : 1, rounds : 1, promotion : 2, atom : 2;
  u32 strides[4], stride_tops, extents[5];
  u8 steps[3], box[5];
} TensorMap;

enum { MARK = 1, TYPE_F32 = 7, TYPE_F32_FTZ, TYPE_TF32 = 11 };

enum { SUMS = 1 << ADD, EXTREMES = 1 << MIN | 1 << MAX, BITWISE = 1 << AND | 1 << OR | 1 << XOR, COUNTS = 1 << INC | 1 << DEC };

/* The bits of an element in global and in shared memory, and the reductions of it at which an H100 does not trap. */
static const struct { u32 bits, shared_bits; Format format; u32 reductions; } elements[16] = {
    {8, 8},
    {16, 16},
    {32, 32, U32, SUMS | EXTREMES | BITWISE | COUNTS},
    {32, 32, S32, SUMS | EXTREMES | BITWISE},
    {64, 64, U64, SUMS | EXTREMES | BITWISE},
    {64, 64, S64, EXTREMES},
    {16, 16, F16, SUMS | EXTREMES},
    {32, 32, F32, SUMS},
    {32, 32, F32, SUMS},
    {64, 64, F64, SUMS},
    {16, 16, BF16, SUMS | EXTREMES},
    {4, 4},
    {4, 8},
    {6, 8},
};

static u32 steps_of(const TensorMap *map) { return map->steps[0] | map->steps[1] << 8; }
static u32 step(const TensorMap *map, u32 axis) { return (steps_of(map) >> 3 * axis & 7) + 1; }
static u32 box_extent(const TensorMap *map, u32 axis) { return map->box[axis] / (axis ? step(map, axis) : 1) + 1; }
static u64 stride(const TensorMap *map, u32 axis) { return ((u64)(map->stride_tops >> 4 * axis & 15) << 32 | map->strides[axis]) << 4; }

/* The values are those of `tensormap.replace`. */
void replace_field(void *address, MapField field, u32 axis, u64 value) {
  TensorMap *map = address;
  u32 steps = (steps_of(map) & ~(7 << 3 * axis)) | ((value - 1) & 7) << 3 * axis, tf32 = value == TYPE_TF32 || value == TYPE_TF32 + 1;
  switch (field) {
    case GLOBAL_ADDRESS: map->address = value; break;
    case GLOBAL_STRIDE:
      map->strides[axis] = value >> 4;
      map->stride_tops = (map->stride_tops & ~(15 << 4 * axis)) | (value >> 36 & 15) << 4 * axis;
      break;
    case GLOBAL_DIM: map->extents[axis] = value - 1; break;
    case BOX_DIM: map->box[axis] = value - 1; break;
    case ELEMENT_STRIDE: map->steps[0] = steps, map->steps[1] = steps >> 8; break;
    case RANK: map->rank = value; break;
    case ELEMTYPE: map->rounds = tf32, map->type = tf32 ? value - TYPE_TF32 + TYPE_F32 : value > TYPE_TF32 ? value - 2 : value; break;
    case INTERLEAVE_LAYOUT: map->interleave = value; break;
    case SWIZZLE_MODE: map->swizzle = value; break;
    case SWIZZLE_ATOMICITY: map->atom = value; break;
    case FILL_MODE: map->fills_nan = value; break;
  }
}

/* The swizzle exchanges pieces of a row, by the bits of the shared address from 128 bytes up. */
static u8 *swizzled(const TensorMap *map, u8 *plain) {
  u64 address = shared_address(plain), row = address >> 7;
  u32 exchange = map->atom == 1 ? (row & 3) << 5 : map->atom == 3 ? (row & 1) << 6 : (row & ((1 << map->swizzle) - 1)) << 4;
  return sim_shared_window + (address ^ exchange);
}

/* Moves 16 bytes of shared memory, of which the tensor has the first `inside`. */
static void move_piece(const TensorCopy *copy, const TensorMap *map, const Actor *actor, u8 *shared, u64 address, u32 inside) {
  u8 *global = inside ? sim_global(address, inside, 1) : 0;
  if (inside && copy->barrier) touch(actor, global, inside, READ);
  else if (inside) touch((Actor[]){bulk_writer(*actor)}, global, inside, mode_of_copy(global, shared, inside, copy->operation));
  if (copy->barrier) {
    for (int half = 0; half < 8; half++) ((u16 *)shared)[half] = map->fills_nan ? 0x7ff7 : 0;
    if (inside) memcpy(shared, global, inside);
    for (R32 *word = (R32 *)shared; map->rounds && word < (R32 *)(shared + inside); word++) word->u32 = encode(word->f32, TF32, RN, 0);
  } else if (inside && copy->operation) reduce(global, shared, inside, (Reduction){copy->operation, elements[map->type].format}, map->type == TYPE_F32_FTZ);
  else if (inside) memcpy(global, shared, inside);
}

/* A row that is narrower than the swizzle takes the swizzle's width in shared memory. */
static void move_box(const TensorCopy *copy, const TensorMap *map, const Actor *actor, u8 *shared, u32 rows) {
  u32 bits = elements[map->type].bits, in_piece = 128 / elements[map->type].shared_bits;
  u32 padding = map->swizzle ? (16 << map->swizzle) - box_extent(map, 0) / in_piece * 16 : 0;
  for (u32 row = 0; row < rows; row++, shared += padding) {
    u64 address = map->address;
    s64 end = map->extents[0] + 1l;
    for (u32 axis = 1, rest = row; axis <= map->rank; rest /= box_extent(map, axis++)) {
      s64 at = copy->gathers ? copy->corner[1 + row] : copy->corner[axis] + (s64)(rest % box_extent(map, axis)) * step(map, axis);
      if (at < 0 || at > map->extents[axis]) end = 0;
      address += at * stride(map, axis - 1);
    }
    for (s64 at = copy->corner[0]; at <= (s64)copy->corner[0] + map->box[0]; at += in_piece, shared += 16) {
      u8 *piece = sim_cluster(shared_address(swizzled(map, shared)), 16, 16);
      s64 inside = at < 0 || at >= end ? 0 : end - at < in_piece ? end - at : in_piece;
      if (inside && !copy->barrier) inside = in_piece; /* An H100 stores a whole piece, also past the end of a row. */
      /* What a store leaves out, it need not have written. */
      if (copy->barrier || inside) touch(actor, piece, 16, copy->barrier ? WRITE : READ);
      move_piece(copy, map, actor, piece, address + at * bits / 8, (inside * bits + 7) / 8);
    }
  }
}

void sim_copy_tensor(const TensorCopy *copy) {
  const TensorMap *map = sim_generic(copy->map, 128, 64);
  u32 bits = elements[map->type].bits, rows = copy->gathers ? 4 : 1;
  if (map->mark != MARK || !bits) sim_fail("these 128 bytes are not a tensor map.");
  if (map->im2col || map->interleave || map->atom == 2) fail(NOT_MODELLED, "a tensor map for im2col, interleaved or with flipped halves");
  if (copy->rank != map->rank + 1) sim_fail("the copy has %u axes, and its tensor map %u.", copy->rank, map->rank + 1);
  if ((s64)copy->corner[0] * bits % 128) sim_fail("the box starts at element %d, off a multiple of 16 bytes.", copy->corner[0]);
  if (map->address % 16) sim_fail("the tensor's address %#lx is not aligned to 16 bytes.", map->address);
  if (map->swizzle && box_extent(map, 0) * elements[map->type].shared_bits > 128 << map->swizzle)
    sim_fail("the box's rows are wider than its swizzle of %u bytes.", 16 << map->swizzle);
  if (copy->operation && !(elements[map->type].reductions >> copy->operation & 1))
    sim_fail("TMA has no such reduction for the tensor map's element type.");
  for (u32 axis = 0; axis < copy->rank && !copy->barrier && !copy->gathers; axis++)
    if (copy->corner[axis] < 0) sim_fail("the box starts at %d on axis %u, and only a load may start below 0.", copy->corner[axis], axis);
  for (u32 axis = 1; axis <= map->rank; axis++) rows *= box_extent(map, axis);
  u8 *shared = sim_cluster(copy->shared, 16, 128);
  EACH_LANE(rank, copy->multicast ?: 1u << rank_of(shared)) {
    void *barrier = copy->multicast ? in_block(copy->barrier, copy->pair ? (rank & ~1) | (rank_of(copy->barrier) & 1) : rank) : copy->barrier;
    if (barrier && rank_of(barrier) >> copy->pair != rank >> copy->pair)
      sim_fail("the mbarrier is in the block of rank %u, and the box goes to that of rank %u.", rank_of(barrier), rank);
    Actor actor = barrier ? async_actor(SELF, agent_of(barrier), ASYNC_PROXY) : bulk_group_actor();
    use_map(&actor, map, barrier);
    move_box(copy, map, &actor, in_block(shared, rank), rows);
    if (barrier) complete_on(barrier, agent_acting(&actor), actor.time, 0, rows * box_extent(map, 0) * bits / 8, 0);
    drop(&actor.clock);
  }
}
