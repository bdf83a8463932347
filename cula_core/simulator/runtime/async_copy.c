/* Copies of contiguous bytes. Each moves its data at once; what its wait changes is only who is known to follow it. */
#include <string.h>

#include "machine.h"

/* A thread's copy that no wait has covered yet; or several, which are over when an mbarrier's agent reaches a time. */
typedef struct Copy {
  struct Copy *next;
  u32 group;
  union { struct { const void *target, *source; u32 size, read; }; struct { u32 agent, time; }; };
} Copy;
typedef struct { Copy *first, *last; } Copies;
typedef struct { Copies pending, handed_over; u32 group, latest_bulk; Groups *bulk; } Started;

PER_CLUSTER static Started *started;
PER_CLUSTER static Copy *unused;

static void start(void) { started = allocate(&cluster_arena, thread_count * sizeof *started); }
AT_CLUSTER_START(start);

static void enqueue(Copies *copies, Copy copy) {
  Copy *item = unused ?: allocate(&cluster_arena, sizeof *item);
  unused = item->next, *item = copy;
  copies->last = *(copies->first ? &copies->last->next : &copies->first) = item;
}

/* The first copy, if it is of a group before `end`. It lasts until the next `enqueue`. */
static const Copy *dequeue(Copies *copies, s64 end) {
  Copy *copy = copies->first;
  if (!copy || copy->group >= end) return 0;
  copies->first = copy->next, copy->next = unused;
  return unused = copy;
}

void sim_copy_async(void *target, u64 source, u32 size, u32 read) {
  u8 bytes[16] = {0};
  if (read > size) sim_fail("the source size %u is larger than the copy's %u bytes.", read, size);
  if (read) memcpy(bytes, sim_global(source, read, size), read);
  Actor actor = thread_actor();
  actor.time = PENDING, actor.flags = ASYNC;
  if (read) touch(&actor, (void *)source, read, READ);
  touch(&actor, target, size, WRITE | (memcmp(target, bytes, size) ? 0 : SAME_VALUE));
  memcpy(target, bytes, size);
  Started *own = &started[SELF->agent];
  if (actor.clock) enqueue(&own->pending, (Copy){0, own->group, {{target, (void *)source, size, read}}});
}

/* The copies of the groups before `end` are over when `agent` reaches `time`. */
static void settle_groups(s64 end, u32 agent, u32 time) {
  for (const Copy *copy; (copy = dequeue(&started[SELF->agent].pending, end));) {
    settle(copy->target, copy->size, WRITE, agent, time);
    if (copy->read) settle(copy->source, copy->read, READ, agent, time);
  }
}

static Groups *bulk_groups(void) {
  Started *own = &started[SELF->agent];
  return own->bulk = own->bulk ?: allocate(&cluster_arena, sizeof *own->bulk);
}

void sim_commit(int bulk) {
  if (bulk) close_group(bulk_groups(), started[SELF->agent].latest_bulk);
  else started[SELF->agent].group++;
}

void sim_wait_group(u32 pending) {
  Started *own = &started[SELF->agent];
  s64 end = (s64)own->group - pending;
  settle_groups(end, SELF->agent, time_of(SELF));
  for (const Copy *copy; (copy = dequeue(&own->handed_over, end));) learn(SELF, copy->agent, 1, copy->time);
}

void sim_wait_bulk_group(u32 pending, int only_reads) {
  u32 last = only_reads ? BULK_READS : BULK_WRITES;
  learn(SELF, queue_of(SELF, MAP_READS), last - MAP_READS + 1, finished_time(bulk_groups(), pending));
}

void sim_arrive_after_copies(void *barrier, int increments) {
  u32 agent = agent_of(barrier), time = ++ticks[agent];
  Started *own = &started[SELF->agent];
  if (own->pending.first) enqueue(&own->handed_over, (Copy){.group = own->pending.last->group, .agent = agent, .time = time});
  settle_groups(own->group + 1l, agent, time);
  complete_on(barrier, agent, time, !increments, 0, 0);
}

u32 next_bulk_time(void) { return started[SELF->agent].latest_bulk = ++ticks[queue_of(SELF, BULK_READS)]; }

Actor bulk_group_actor(void) {
  Actor actor = async_actor(SELF, queue_of(SELF, BULK_READS), ASYNC_PROXY);
  started[SELF->agent].latest_bulk = actor.time;
  visit(&actor, sim_thread->rank);
  return actor;
}

u32 mode_of_copy(const void *target, const void *source, u32 size, u32 reduces) {
  if (reduces) return WRITE | STRONG | SCOPE_GPU | UPDATES;
  return is_shared(target) || memcmp(target, source, size) ? WRITE : WRITE | SAME_VALUE;
}

static void write_bytes(const Actor *actor, void *target, const void *source, u32 size, Reduction reduction) {
  u32 mode = mode_of_copy(target, source, size, reduction.operation);
  if (reduction.operation && is_shared(target)) check_initialised(actor, target, size, mode);
  touch(actor, target, size, mode);
  if (reduction.operation) reduce(target, source, size, reduction, 0);
  else memmove(target, source, size);
}

/* `source` is either in the kernel's memory, or holds the values of registers. */
static void deliver(void *target, const void *source, int is_memory, u32 size, Reduction reduction, void *barrier, u32 flags) {
  if (rank_of(target) != rank_of(barrier)) sim_fail("the mbarrier must be in the same block as the bytes that it counts.");
  Actor actor = async_actor(SELF, agent_of(barrier), flags);
  if (is_shared(source)) visit(&actor, rank_of(source));
  if (is_memory) touch(&actor, source, size, READ);
  write_bytes(&actor, target, source, size, reduction);
  complete_on(barrier, agent_acting(&actor), actor.time, 0, size, flags & ASYNC_PROXY ? 0 : RELEASES | SCOPE_CLUSTER);
  drop(&actor.clock);
}

void write_async(void *target, const void *values, u32 size, Reduction reduction, void *barrier, u32 flags) {
  deliver(target, values, 0, size, reduction, barrier, flags);
}

void sim_store_async(void *target, const void *values, u32 size, Reduction reduction, void *barrier) {
  if (sim_blocks == 1)
    report(MISUSE, 0, "st.async and red.async need a cluster of several blocks.\n%s is at @%u", name_of(SELF->agent), sim_line);
  write_async(target, values, size, reduction, barrier, 0);
}

void sim_copy_bulk(void *target, const void *source, u32 size, Reduction reduction, void *barrier, u32 multicast) {
  if (size % 16) sim_fail("a bulk copy's size must be a multiple of 16, not %u.", size);
  if (is_shared(source) && is_shared(target) && rank_of(target) == sim_thread->rank)
    report(MISUSE, 0, "a bulk copy within shared memory must go to another block.\n%s is at @%u", name_of(SELF->agent), sim_line);
  EACH_LANE(rank, multicast) deliver(in_block(target, rank), source, 1, size, reduction, in_block(barrier, rank), ASYNC_PROXY);
  if (multicast) return;
  if (barrier) return deliver(target, source, 1, size, reduction, barrier, ASYNC_PROXY);
  Actor reader = bulk_group_actor(), writer = bulk_writer(reader);
  touch(&reader, source, size, READ);
  write_bytes(&writer, target, source, size, reduction);
  drop(&reader.clock);
}
