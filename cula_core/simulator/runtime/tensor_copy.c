/* Tiled copies through a tensor map. The map's 128 bytes have the simulator's own layout; see tensor_maps.py. */
#include "simulator.h"

enum { MARK = 0x70616d74 };

/* The element types, in the order of `tensormap.replace`. Copies only move the ones that no reduction takes. */
static const struct { u32 size; Format format; } elements[] = {
    {1, U16}, {2, U16}, {4, U32}, {4, S32}, {8, U64}, {8, S64}, {2, F16}, {4, F32}, {4, F32}, {8, F64}, {2, BF16},
};

TensorMap *sim_tensor_map(void *address) {
  TensorMap *map = address;
  if (map->mark != MARK) sim_fail("these 128 bytes are not a tensor map");
  return map;
}

static u32 box_extent(const TensorMap *map, u32 axis) {
  u32 step = axis ? map->element_stride[axis] : 1;
  return (map->box_dim[axis] + step - 1) / step;
}

/* The swizzle exchanges 16-byte pieces of a row, by the bits of the shared address from 128 bytes up. */
static u8 *swizzled(const TensorMap *map, u8 *plain) {
  u32 offset = plain - sim_shared_window;
  return sim_shared_window + (offset ^ (offset >> 7 & ((1 << map->swizzle_mode) - 1)) << 4);
}

static void land_box(const Copy *copy) {
  const TensorMap *map = copy->source;
  u32 size = elements[map->elemtype].size;
  for (u32 i = 0; i < copy->size / size; i++) {
    u64 address = map->global_address;
    int inside = 1;
    for (u32 axis = 0, rest = i; axis <= map->rank; rest /= box_extent(map, axis++)) {
      s64 at = copy->words[axis] + (s64)(rest % box_extent(map, axis)) * (axis ? map->element_stride[axis] : 1);
      inside &= 0 <= at && at < map->global_dim[axis];
      address += at * (axis ? map->global_stride[axis - 1] : size);
    }
    u8 *shared = swizzled(map, (u8 *)copy->target + i * size), *global = inside ? sim_global(address, size, size) : 0;
    if (copy->barrier) global ? memcpy(shared, global, size) : memset(shared, map->fill_mode ? 255 : 0, size);
    else if (global && copy->reduction.operation) reduce(global, shared, size, copy->reduction, 0);
    else if (global) memcpy(global, shared, size);
  }
}

void sim_copy_tensor(u32 shared, u64 address, u32 rank, const s32 *corner, u32 operation, void *barrier) {
  const TensorMap *map = sim_tensor_map(sim_generic(address, 128, 64));
  if (rank != map->rank + 1) sim_fail("the copy has %u coordinates, and its tensor map %u axes", rank, map->rank + 1);
  if (map->elemtype >= sizeof elements / sizeof *elements) sim_fail("this element type is not modelled");
  u32 size = elements[map->elemtype].size;
  if (corner[0] * size % 16) sim_fail("the box starts at element %d, off a multiple of 16 bytes", corner[0]);
  for (u32 axis = 0; axis < rank; axis++) size *= box_extent(map, axis);
  Copy copy = {land_box, sim_shared(shared, size, 128), barrier, map, size};
  copy.reduction = (Reduction){operation, elements[map->elemtype].format};
  memcpy(copy.words, corner, rank * sizeof *corner);
  if (barrier) memset(copy.target, 255, size);
  defer(copy);
}
