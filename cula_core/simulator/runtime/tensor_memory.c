/* Tensor memory: its allocation, and a warp's loads and stores. An address is a lane, and a column in the low 16 bits. */
#include "machine.h"

enum { UNIT = 32 };

/* `allocated` and `freed` have a bit for each `UNIT` columns. */
PER_CLUSTER static struct { u32 allocated, freed, relinquished, line, (*cells)[COLUMNS]; } blocks[MAX_BLOCKS];

static void check_freed(void) {
  __auto_type block = &blocks[sim_thread->rank];
  if (block->allocated)
    sim_fail("the block exits with %u columns of tensor memory allocated.\nthey are allocated at @%u",
             UNIT * __builtin_popcount(block->allocated), block->line);
}
AT_BLOCK_END(check_freed);

static u32 units(u32 column, u32 columns) { return (2u << (column + columns - 1) / UNIT) - (1u << column / UNIT); }

u32 *tmem_cells(const Actor *actor, u32 rank, u32 address, u32 lanes, u32 columns, u32 mode) {
  u32 lane = address >> 16, column = address & 0xffff;
  if (lane + lanes > LANES || column + columns > COLUMNS || units(column, columns) & ~blocks[rank].allocated)
    fail(OUT_OF_BOUNDS, "lanes %u-%u, columns %u-%u are not all in allocated tensor memory.", lane, lane + lanes - 1, column,
         column + columns - 1);
  touch_tmem(actor, rank, lane, lanes, column, columns, mode);
  return &blocks[rank].cells[lane][column];
}

static void check_columns(u32 columns) {
  if (columns < UNIT || columns > COLUMNS || columns % UNIT) sim_fail("tensor memory does not come in %u columns.", columns);
}

/* The words are the shared address, and the number of columns. The blocks of a pair each allocate their own. */
void warp_tcgen05_alloc(u32 **lanes, u32 members) {
  __auto_type block = &blocks[sim_thread->rank];
  u32 columns = lanes[0][1], column = 0;
  check_columns(columns);
  if (block->relinquished) sim_fail("the block has given up its right to allocate tensor memory.");
  while (column + columns <= COLUMNS && block->allocated & units(column, columns)) column += columns;
  if (column + columns > COLUMNS) sim_fail("%u more columns of tensor memory would never be granted.", columns);
  block->allocated |= units(column, columns), block->freed &= ~block->allocated, block->line = sim_line;
  block->cells = block->cells ?: allocate(&cluster_arena, LANES * sizeof *block->cells);
  for (u32 lane = 0; lane < LANES; lane++) memset(&block->cells[lane][column], 255, 4 * columns);
  *(u32 *)sim_warp_access(sim_shared(lanes[0][0], 4, 4), 4, WRITE) = column;
}

/* Freeing columns must follow every use of them, as a write must. Several warps may free the same: cuDNN relies on that. */
void warp_tcgen05_dealloc(u32 **lanes, u32 members) {
  __auto_type block = &blocks[sim_thread->rank];
  Actor actor = warp_actor(JOINT, 0);
  check_columns(lanes[0][1]);
  u32 freed = units(lanes[0][0] % COLUMNS, lanes[0][1]);
  if (lanes[0][0] < COLUMNS && !(freed & ~block->freed)) return;
  tmem_cells(&actor, sim_thread->rank, lanes[0][0], LANES, lanes[0][1], WRITE);
  block->allocated &= ~freed, block->freed |= freed;
}

void warp_tcgen05_relinquish_alloc_permit(u32 **lanes, u32 members) { blocks[sim_thread->rank].relinquished = 1; }

typedef struct { u32 address; Shape shape; u32 packed, split, count, mode; R32 *registers; u32 *in_flight; const u32 *indices; } Transfer;

/* The offset among the cells of a lane's register, before packing. */
static inline void locate(Shape shape, u32 lane, u32 index, u32 *row, u32 *column) {
  switch (shape) {
    case SHAPE_32X32B: *row = lane, *column = index; break;
    case SHAPE_16X64B: *row = lane / 4 + lane % 2 * 8, *column = lane / 2 % 2 + 2 * index; break;
    case SHAPE_16X128B: *row = lane / 4 + index % 2 * 8, *column = lane % 4 + index / 2 * 4; break;
    case SHAPE_16X256B: *row = lane / 4 + index / 2 % 2 * 8, *column = lane % 4 * 2 + index % 2 + index / 4 * 8; break;
    default: *row = lane % 16, *column = index;
  }
}

/* A warp's loads and stores follow its earlier loads, and its stores follow each other. */
static void warp_transfer(u32 **lanes, u32 members) {
  const Transfer *first = (const Transfer *)lanes[0];
  u32 rows = first->shape == SHAPE_32X32B ? 32 : 16, halves = first->shape == SHAPE_16X32BX2;
  /* A warp reaches its own quarter of the lanes, whichever the address names. cuLA relies on that. */
  u32 address = (first->address & ~(96 << 16)) | sim_thread->warp % 4 * 32 << 16, top = address >> 16;
  u32 columns = first->count * (rows == 32 || halves ? 1 : 2) << first->packed;
  if (top - sim_thread->warp % 4 * 32 > 32 - rows)
    fail(OUT_OF_BOUNDS, "warp %u cannot reach lanes %u-%u of tensor memory.", sim_thread->warp, top, top + rows - 1);
  Actor actor = warp_actor(first->mode == WRITE ? TMEM_STORES : TMEM_LOADS, ASYNC);
  actor.follows |= actor.lanes | 1u << queue_of(SELF, TMEM_LOADS) % 32;
  u32 *starts[2];
  for (u32 half = 0; half <= halves; half++)
    starts[half] = tmem_cells(&actor, sim_thread->rank, address + half * first->split, rows, columns, first->mode);
  for (u32 lane = 0; lane < 32; lane++) {
    const Transfer *own = (const Transfer *)lanes[lane];
    if (own->address != first->address && is_news(MISUSE, 0))
      report(MISUSE, 0, "a lane gives another address of tensor memory than lane 0.\n%s is at @%u", name_of(first_lane(SELF)[lane].agent), sim_line);
    for (u32 i = 0, row, column; i < own->count; i++) {
      locate(own->shape, lane, i, &row, &column);
      u32 *cell = starts[halves ? lane / 16 : 0] + row * COLUMNS + (column << own->packed);
      if (own->mode == READ) own->in_flight[own->indices[i]] = actor.time;
      if (own->mode == READ) own->registers[own->indices[i]].u32 = own->packed ? (cell[0] & 0xffff) | cell[1] << 16 : *cell;
      else if (own->packed) cell[0] = own->registers[i].u16, cell[1] = own->registers[i].u32 >> 16;
      else *cell = own->registers[i].u32;
    }
  }
}

void sim_tcgen05_load(u32 address, Shape shape, u32 packed, u32 split, u32 count, R32 *registers, u32 *in_flight,
                      const u32 *indices) {
  sim_collective(warp_transfer, (u32 *)&(Transfer){address, shape, packed, split, count, READ, registers, in_flight, indices}, ALIGNED);
}

void sim_tcgen05_store(u32 address, Shape shape, u32 packed, u32 split, u32 count, u32 *values) {
  sim_collective(warp_transfer, (u32 *)&(Transfer){address, shape, packed, split, count, WRITE, (R32 *)values}, ALIGNED);
}

/* A load whose result has been used is over, wait or no wait. FlashAttention and CUTLASS rely on that. */
void sim_tcgen05_used(u32 ticket) { learn(SELF, queue_of(SELF, TMEM_LOADS), 1, sim_thread->arrived = ticket); }

/* The word says whether it waits for stores. */
void warp_tcgen05_wait(u32 **lanes, u32 members) {
  u32 agent = queue_of(SELF, lanes[0][0] ? TMEM_STORES : TMEM_LOADS);
  learn_together(SELF, agent, ticks[agent]);
  if (!lanes[0][0]) EACH_LANE(lane, members) first_lane(SELF)[lane].is.arrived = ticks[agent];
}
