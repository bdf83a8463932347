/* A copy lands as late as it may, and its shared target is poison from its start until then. */
#include <stdlib.h>

#include "simulator.h"

typedef struct { Copy *copies; u32 count, capacity, landed, group; } Queue;

/* Each thread's plain and bulk groups, and the block's copies that report to mbarriers. */
static Queue groups[MAX_THREADS][2], reporting;

static Queue *queue_of(Thread *thread, int bulk) { return &groups[32 * thread->warp + thread->lane][bulk]; }

static void push(Queue *queue, Copy copy) {
  if (queue->count == queue->capacity)
    queue->copies = realloc(queue->copies, (queue->capacity = 2 * queue->capacity + 16) * sizeof copy);
  copy.group = queue->group, copy.line = sim_line, copy.thread = sim_thread;
  queue->copies[queue->count++] = copy;
}

/* A fault is blamed on the thread and the instruction that started the copy. */
static void land(const Copy *copy) {
  Thread *thread = sim_thread;
  u32 line = sim_line;
  sim_thread = copy->thread, sim_line = copy->line;
  copy->land(copy);
  if (copy->barrier && copy->size) sim_mbarrier_update(copy->barrier, 0, -copy->size);
  sim_thread = thread, sim_line = line;
}

static int is_shared(const void *pointer) { return (u64)((u8 *)pointer - sim_shared_window) < sim_launch.shared_end; }

static void land_bytes(const Copy *copy) {
  if (copy->reduction.operation) return reduce(copy->target, copy->source, copy->size, copy->reduction, 0);
  memcpy(copy->target, copy->source, copy->read);
  memset((u8 *)copy->target + copy->read, 0, copy->size - copy->read);
}

static void land_words(const Copy *copy) { memcpy(copy->target, copy->words, copy->size); }

static void land_arrival(const Copy *arrival) {
  Queue *queue = queue_of(arrival->thread, 0);
  while (queue->landed < arrival->read) land(&queue->copies[queue->landed++]);
  sim_mbarrier_update(arrival->barrier, 1, 0);
}

void defer(Copy copy) { push(copy.barrier ? &reporting : queue_of(sim_thread, 1), copy); }

void sim_copy_async(void *target, u64 source, u32 size, u32 read) {
  if (read > size) sim_fail("the source size %u is larger than the copy's %u bytes", read, size);
  memset(target, 255, size);
  push(queue_of(sim_thread, 0),
       (Copy){land_bytes, target, .source = read ? sim_global(source, read, size) : target, .size = size, .read = read});
}

void sim_copy_bulk(void *target, const void *source, u32 size, Reduction reduction, void *barrier) {
  if (size % 16) sim_fail("a bulk copy's size must be a multiple of 16, not %u", size);
  if (is_shared(target) && !reduction.operation) memset(target, 255, size);
  defer((Copy){land_bytes, target, barrier, source, size, size, .reduction = reduction});
}

void sim_store_async(void *target, const u32 *words, u32 size, void *barrier) {
  Copy copy = {land_words, target, barrier, .size = size};
  memcpy(copy.words, words, size);
  memset(target, 255, size);
  defer(copy);
}

void sim_commit(int bulk) { queue_of(sim_thread, bulk)->group++; }

void sim_wait_group(int bulk, u32 pending) {
  Queue *queue = queue_of(sim_thread, bulk);
  while (queue->landed < queue->count && queue->copies[queue->landed].group + pending < queue->group)
    land(&queue->copies[queue->landed++]);
}

void sim_arrive_after_copies(void *barrier, int increments) {
  if (increments) sim_mbarrier_update(barrier, -1, 0);
  defer((Copy){land_arrival, .barrier = barrier, .read = queue_of(sim_thread, 0)->count});
}

/* Lands what reports to one mbarrier that a thread waits for. */
static int land_awaited(void) {
  void *awaited = 0, *unwanted = 0;
  u32 kept = 0;
  for (u32 i = 0; i < reporting.count; i++) {
    Copy *copy = &reporting.copies[i];
    if (!awaited && copy->barrier != unwanted) *(is_awaited(copy->barrier) ? &awaited : &unwanted) = copy->barrier;
    if (copy->barrier == awaited) land(copy);
    else reporting.copies[kept++] = *copy;
  }
  reporting.count = kept;
  return awaited != 0;
}
WHEN_IDLE(land_awaited);

static u32 thread_count(void) { return sim_launch.block[0] * sim_launch.block[1] * sim_launch.block[2]; }

static void clear_queues(void) {
  reporting.count = 0;
  for (Queue *queue = groups[0]; queue < groups[0] + 2 * thread_count(); queue++)
    queue->count = queue->landed = queue->group = 0;
}
AT_BLOCK_START(clear_queues);

static void check_bulk_groups(void) {
  for (u32 i = 0; i < thread_count(); i++) {
    Queue *queue = &groups[i][1];
    if (queue->landed == queue->count) continue;
    sim_thread = queue->copies[queue->landed].thread, sim_line = queue->copies[queue->landed].line;
    sim_fail("the block exits while this copy may still read its shared memory; commit it and wait for its group");
  }
}
AT_BLOCK_END(check_bulk_groups);
