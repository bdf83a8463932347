/* The accesses to shared and tensor memory that a later one must follow, and the check that it does.
 *
 * A cell is 16 bytes of shared memory, or 16 lanes of one column of tensor memory. Its parts are those bytes or lanes. */
#include <immintrin.h>
#include <stdio.h>
#include <stdlib.h>

#include "machine.h"

enum { SHARED_CELLS = SHARED_CAPACITY / 16, TMEM_CELLS = LANES / 16 * COLUMNS };

typedef struct { u32 time, lanes, line : 24, flags : 8; u16 group, parts; } Access;
typedef struct { Access *items; u32 count, capacity; } Accesses;
typedef struct { Accesses writes, reads; } Cell;

static Cell cells[MAX_BLOCKS][SHARED_CELLS + TMEM_CELLS];
static u32 uses_tmem;
/* For each block, each agent's latest access from another block. */
static struct { u32 time, line; } *visits;

static void forget(Cell *cell, u32 count) {
  for (; count--; cell++) cell->writes.count = cell->reads.count = 0;
}

static void clear(void) {
  if (!sim_launch.checked) return;
  for (u32 rank = 0; rank < sim_blocks; rank++) forget(cells[rank], (sim_launch.shared_end + 15) / 16);
  EACH_LANE(rank, uses_tmem) forget(cells[rank] + SHARED_CELLS, TMEM_CELLS);
  free(visits);
  uses_tmem = 0, visits = calloc(sim_blocks * agents, sizeof *visits);
}
AT_CLUSTER_START(clear);

/* Those of `lanes` whose time in `times` has not reached `time`. */
static inline u32 behind(const u32 *times, u32 lanes, u32 time) {
  if (!(lanes & (lanes - 1))) return lanes && times[__builtin_ctz(lanes)] < time ? lanes : 0;
  u32 reached = 0;
  for (int i = 0; i < 32; i += 8) {
    __m256i known = _mm256_load_si256((const __m256i *)(times + i));
    __m256i enough = _mm256_cmpeq_epi32(_mm256_max_epu32(known, _mm256_set1_epi32(time)), known);
    reached |= (u32)_mm256_movemask_ps((__m256)enough) << i;
  }
  return lanes & ~reached;
}

/* The lanes of `earlier` that the actor is not known to follow. */
static inline u32 unordered(const Actor *actor, const Access *earlier) {
  u32 lanes = earlier->lanes;
  if (earlier->group == actor->group && earlier->time != PENDING) {
    if (earlier->time <= actor->synchronised) return 0;
    lanes &= ~actor->follows;
  }
  lanes = behind(actor->clock->times + earlier->group, lanes, earlier->time);
  if (lanes && actor->flags & earlier->flags & PIPELINED)
    lanes = behind(actor->clock->times + agents + earlier->group, lanes, earlier->time);
  return lanes;
}

static const char *place_of(const Cell *cell, u32 parts) {
  static char text[96];
  u32 index = (cell - cells[0]) % (SHARED_CELLS + TMEM_CELLS), part = __builtin_ctz(parts), in_tmem = index - SHARED_CELLS;
  int used = index < SHARED_CELLS ? sprintf(text, "byte %u of shared memory", 16 * index + part - SHARED_START)
                                  : sprintf(text, "lane %u, column %u of tensor memory", in_tmem / COLUMNS * 16 + part, in_tmem % COLUMNS);
  if (sim_blocks > 1) sprintf(text + used, " in the block of rank %lu", (cell - cells[0]) / (SHARED_CELLS + TMEM_CELLS));
  return text;
}

__attribute__((cold)) static void conflict(Finding kind, const Actor *actor, u32 mode, const Cell *cell, u32 parts,
                                           const Access *earlier, u32 lanes) {
  static const char *causes[] = {
      [RACE] = "nothing orders two accesses to %s. Put a barrier between them.",
      [PROXY_FENCE] = "no fence.proxy.async lies between a thread's access to %s and that of the async proxy. "
                      "Put one after the first, before the barrier that hands the buffer over.",
      [REUSE] = "%s is overwritten while an asynchronous reader may still need it. Wait for the reader first.",
      [EARLY_READ] = "%s is read while an asynchronous write may still be under way. Wait for the write first.",
  };
  if (!is_news(kind, earlier->line)) return;
  char cause[320];
  snprintf(cause, sizeof cause, causes[kind], place_of(cell, parts & earlier->parts));
  report(kind, earlier->line, "%s\n%s %s at @%u\n%s %s at @%u", cause, name_of(earlier->group + __builtin_ctz(lanes)),
         earlier->flags & WRITE ? "writes" : "reads", earlier->line, name_of(actor->group + __builtin_ctz(actor->lanes)),
         mode & WRITE ? "writes" : "reads", sim_line);
}

/* Whether the actor follows another write of the same value as `write`. No other writes overlap. */
static int follows_twin(const Actor *actor, const Cell *cell, const Access *write, u32 parts) {
  parts &= write->parts;
  for (const Access *each = cell->writes.items; each < cell->writes.items + cell->writes.count; each++)
    if (each->line == write->line && !(each->flags & ATOMIC) && unordered(actor, each) != each->lanes) parts &= ~each->parts;
  return !parts;
}

static inline void check(const Actor *actor, u32 mode, const Cell *cell, u32 parts, const Access *earlier) {
  if (mode & earlier->flags & ATOMIC) return;
  u32 lanes = unordered(actor, earlier);
  if (lanes) {
    if (!(mode & WRITE) && follows_twin(actor, cell, earlier, parts)) return;
    Finding kind = !(earlier->flags & ASYNC) || mode & earlier->flags & WRITE ? RACE : mode & WRITE ? REUSE : EARLY_READ;
    conflict(kind, actor, mode, cell, parts, earlier, lanes);
  } else if (mode & ~earlier->flags & ASYNC_PROXY) {
    lanes = behind(actor->clock->times + agents + earlier->group, earlier->lanes, earlier->time);
    if (lanes) conflict(PROXY_FENCE, actor, mode, cell, parts, earlier, lanes);
  }
}

static inline void append(Accesses *list, const Actor *actor, u32 parts, u32 mode) {
  if (list->count == list->capacity)
    list->items = realloc(list->items, (list->capacity = list->capacity ? 2 * list->capacity : 2) * sizeof(Access));
  list->items[list->count++] = (Access){actor->time, actor->lanes, sim_line, mode, actor->group, parts};
}

/* Adds an access that does not conflict with the list's, in place of the actor's own that it stands for. */
static inline void join(Accesses *list, const Actor *actor, u32 parts, u32 mode) {
  Access *same = 0;
  for (Access *each = list->items; each < list->items + list->count; each++) {
    if (each->group != actor->group || each->parts & ~parts || each->flags != (u8)mode) continue;
    if (each->time == actor->time && each->parts == parts && each->line == sim_line) same = each;
    else if (each->time <= actor->synchronised || !(each->lanes &= ~actor->lanes)) *each-- = list->items[--list->count];
  }
  if (same) same->lanes |= actor->lanes;
  else append(list, actor, parts, mode);
}

/* Checks a write against the list, and takes from the list what the write stands for from now on. */
static inline void overwrite(Accesses *list, const Actor *actor, Cell *cell, u32 parts, u32 mode) {
  for (Access *each = list->items; each < list->items + list->count; each++) {
    if (!(each->parts & parts)) continue;
    check(actor, mode, cell, parts, each);
    if (!(mode & ATOMIC) && !(each->parts &= ~parts)) *each-- = list->items[--list->count];
  }
}

/* Threads may store the same value by the same instruction in any order. */
static int is_twin(const Actor *actor, const Cell *cell, u32 parts) {
  for (const Access *each = cell->writes.items; each < cell->writes.items + cell->writes.count; each++)
    if (each->line == sim_line && each->parts == parts && unordered(actor, each)) return 1;
  return 0;
}

/* Checks a read against the writes. Returns the parts that nothing has written. */
static inline u32 follow_writes(const Actor *actor, const Cell *cell, u32 parts, u32 mode) {
  u32 unwritten = parts;
  for (const Access *each = cell->writes.items; each < cell->writes.items + cell->writes.count; each++)
    if (each->parts & parts) unwritten &= ~each->parts, check(actor, mode, cell, parts, each);
  return unwritten;
}

static inline u32 touch_cell(const Actor *actor, Cell *cell, u32 parts, u32 mode) {
  if (!(mode & WRITE)) {
    u32 unwritten = follow_writes(actor, cell, parts, mode);
    join(&cell->reads, actor, parts, mode);
    return unwritten;
  }
  if (mode & SAME_VALUE && is_twin(actor, cell, parts)) return join(&cell->writes, actor, parts, mode & ~SAME_VALUE), 0;
  mode &= ~SAME_VALUE;
  overwrite(&cell->writes, actor, cell, parts, mode);
  overwrite(&cell->reads, actor, cell, parts, mode);
  (mode & ATOMIC ? join : append)(&cell->writes, actor, parts, mode);
  return 0;
}

static inline Cell *cell_of(const void *shared) { return &cells[rank_of(shared)][offset_of(shared) / 16]; }
static inline u32 parts_of(const void *shared, u32 size) { return ((1u << size) - 1) << offset_of(shared) % 16; }

void touch(const Actor *actor, const void *shared, u32 size, u32 mode) {
  if (!actor->clock) return;
  if (rank_of(shared) != sim_thread->rank) visit(actor, rank_of(shared));
  Cell *cell = cell_of(shared);
  for (u32 parts = parts_of(shared, size < 16 ? size : 16), count = (size + 15) / 16; count--; cell++) {
    u32 unwritten = touch_cell(actor, cell, parts, mode | actor->flags);
    if (unwritten && is_news(UNINITIALISED, 0))
      report(UNINITIALISED, 0, "%s is read before anything has written it.\n%s reads at @%u", place_of(cell, unwritten),
             name_of(actor->group + __builtin_ctz(actor->lanes)), sim_line);
  }
}

void touch_tmem(const Actor *actor, u32 rank, u32 first_lane, u32 lanes, u32 column, u32 columns, u32 mode) {
  if (!actor->clock) return;
  uses_tmem |= 1 << rank;
  mode |= actor->flags & ~ASYNC_PROXY;
  for (u32 lane = first_lane, end = lane + lanes; lane < end; lane = (lane | 15) + 1) {
    u32 parts = ((1u << (end - lane < 16 ? end - lane : 16)) - 1) << lane % 16 & 0xffff;
    Cell *cell = &cells[rank][SHARED_CELLS + lane / 16 * COLUMNS + column];
    for (u32 i = 0; i < columns; i++) touch_cell(actor, cell + i, parts, mode);
  }
}

void check_written(const void *shared) {
  Actor actor = thread_actor();
  if (actor.clock) follow_writes(&actor, cell_of(shared), parts_of(shared, 8), READ);
}

void settle(const void *shared, u32 size, u32 agent, u32 time) {
  if (!SELF->clock) return;
  Accesses *writes = &cell_of(shared)->writes;
  for (Access *each = writes->items; each < writes->items + writes->count; each++) {
    u32 lane = 1u << sim_thread->lane;
    if (each->time != PENDING || each->group != (SELF->agent & ~31) || !(each->lanes & lane)) continue;
    if (each->parts & ~parts_of(shared, size)) continue;
    Access settled = *each;
    settled.group = agent & ~31, settled.lanes = 1u << agent % 32, settled.time = time;
    if (each->lanes &= ~lane) append(writes, &(Actor){0}, 0, 0), each = &writes->items[writes->count - 1];
    *each = settled;
    return;
  }
}

Actor thread_actor(void) {
  const Thread *t = SELF;
  u32 lane = 1u << t->is.lane;
  return (Actor){t->clock, t->agent & ~31, lane, time_of(t), 0, lane, t->warp->synchronised};
}

Actor async_actor(Thread *t, u32 agent, u32 flags) {
  Actor actor = {0, agent & ~31, 1u << agent % 32, ++ticks[agent], flags | ASYNC};
  publish(t, &actor.clock);
  return actor;
}

void *sim_access(void *pointer, u32 size, u32 mode) {
  if (!is_shared(pointer)) return pointer;
  Actor actor = thread_actor();
  touch(&actor, pointer, size, mode);
  return pointer;
}

/* The lanes have just met, and whoever learns of that from any of them learns of this access. */
void *sim_warp_access(void *pointer, u32 size, u32 mode) {
  Actor actor = thread_actor();
  actor.lanes = 1, actor.time = actor.synchronised;
  touch(&actor, pointer, size, mode);
  return pointer;
}

void sim_store(void *pointer, const void *values, u32 size, u32 mode) {
  u32 same = SAME_VALUE;
  for (u32 i = 0; i < size && same; i++) same = ((u8 *)pointer)[i] == ((const u8 *)values)[i] ? same : 0;
  memcpy(sim_access(pointer, size, mode | WRITE | same), values, size);
}

static void report_visit(u32 rank, u32 agent, u32 line, u32 exit_line) {
  const u32 *block = threads[rank * block_size].is.block;
  u32 running = sim_line;
  sim_line = line;
  if (is_news(EARLY_EXIT, 0))
    report(EARLY_EXIT, 0, "block (%u, %u, %u) may exit while its shared memory is still in use. Wait for this access "
           "before the block ends: by its group or mbarrier, or by a cluster barrier.\n%s uses it at @%u\nthe block ends at @%u",
           block[0], block[1], block[2], name_of(agent), line, exit_line);
  sim_line = running;
}

void visit(const Actor *actor, u32 rank) {
  if (!actor->clock) return;
  u32 agent = actor->group + __builtin_ctz(actor->lanes);
  if (!alive[rank]) report_visit(rank, agent, sim_line, threads[rank * block_size].line);
  visits[rank * agents + agent].time = actor->time, visits[rank * agents + agent].line = sim_line;
}

void check_visitors(const Clock *known) {
  for (u32 agent = 0, rank = sim_thread->rank; known && agent < agents; agent++)
    if (visits[rank * agents + agent].time > known->times[agent])
      report_visit(rank, agent, visits[rank * agents + agent].line, SELF->line);
}
