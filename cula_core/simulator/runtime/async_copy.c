/* Copies of contiguous bytes. Each moves its data at once; what its wait changes is only who is known to follow it. */
#include <stdlib.h>
#include <string.h>

#include "machine.h"

typedef struct { void *target; u32 size, group; } Copy;
typedef struct { Copy *copies; u32 count, capacity, settled, group; Groups bulk; } Started;

static Started started[MAX_BLOCKS * MAX_THREADS];

static void clear(void) {
  for (Started *each = started; each < started + sim_blocks * block_size; each++)
    each->count = each->settled = each->group = each->bulk.count = 0;
}
AT_CLUSTER_START(clear);

void sim_copy_async(void *target, u64 source, u32 size, u32 read) {
  u8 bytes[16] = {0};
  if (read > size) sim_fail("the source size %u is larger than the copy's %u bytes.", read, size);
  if (read) memcpy(bytes, sim_global(source, read, size), read);
  Actor actor = thread_actor();
  actor.time = PENDING, actor.flags = ASYNC;
  touch(&actor, target, size, WRITE | (memcmp(target, bytes, size) ? 0 : SAME_VALUE));
  memcpy(target, bytes, size);
  Started *own = &started[SELF->agent];
  if (own->settled == own->count) own->settled = own->count = 0;
  if (own->count == own->capacity) own->copies = realloc(own->copies, (own->capacity = 2 * own->capacity + 16) * sizeof(Copy));
  own->copies[own->count++] = (Copy){target, size, own->group};
}

/* The copies of the groups before `end` are over when `agent` reaches `time`. */
static void settle_groups(s64 end, u32 agent, u32 time) {
  Started *own = &started[SELF->agent];
  for (Copy *copy; own->settled < own->count && (copy = &own->copies[own->settled])->group < end; own->settled++)
    settle(copy->target, copy->size, agent, time);
}

void sim_commit(int bulk) {
  Started *own = &started[SELF->agent];
  if (bulk) close_group(&own->bulk, ticks[queue_of(SELF, BULK_COPIES)]);
  else own->group++;
}

void sim_wait_group(int bulk, u32 pending) {
  Started *own = &started[SELF->agent];
  if (bulk) learn(SELF, queue_of(SELF, BULK_COPIES), finished_time(&own->bulk, pending));
  else settle_groups((s64)own->group - pending, SELF->agent, time_of(SELF));
}

void sim_arrive_after_copies(void *barrier, int increments) {
  u32 agent = agent_of(barrier);
  Actor copies = {0, agent & ~31, 1u << agent % 32, ++ticks[agent]};
  settle_groups(started[SELF->agent].group + 1l, agent, copies.time);
  complete_on(barrier, &copies, !increments, 0);
}

Actor bulk_group_actor(void) {
  Actor actor = async_actor(SELF, queue_of(SELF, BULK_COPIES), ASYNC_PROXY);
  visit(&actor, sim_thread->rank);
  return actor;
}

static void move(const Actor *actor, void *target, const void *source, u32 size, Reduction reduction) {
  if (is_shared(source)) touch(actor, source, size, READ);
  if (is_shared(target)) touch(actor, target, size, reduction.operation ? WRITE | ATOMIC : WRITE);
  if (reduction.operation) reduce(target, source, size, reduction, 0);
  else memmove(target, source, size);
}

void write_async(void *target, const void *source, u32 size, Reduction reduction, void *barrier, u32 flags) {
  if (rank_of(target) != rank_of(barrier)) sim_fail("the mbarrier must be in the same block as the bytes that it counts.");
  Actor actor = async_actor(SELF, agent_of(barrier), flags);
  if (is_shared(source)) visit(&actor, rank_of(source));
  move(&actor, target, source, size, reduction);
  complete_on(barrier, &actor, 0, size);
  drop(&actor.clock);
}

void sim_store_async(void *target, const void *values, u32 size, Reduction reduction, void *barrier) {
  write_async(target, values, size, reduction, barrier, 0);
}

void sim_copy_bulk(void *target, const void *source, u32 size, Reduction reduction, void *barrier, u32 multicast) {
  if (size % 16) sim_fail("a bulk copy's size must be a multiple of 16, not %u.", size);
  EACH_LANE(rank, multicast) write_async(in_block(target, rank), source, size, reduction, in_block(barrier, rank), ASYNC_PROXY);
  if (multicast) return;
  if (barrier) return write_async(target, source, size, reduction, barrier, ASYNC_PROXY);
  Actor actor = bulk_group_actor();
  move(&actor, target, source, size, reduction);
  drop(&actor.clock);
}
