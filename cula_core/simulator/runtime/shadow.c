/* The check that an access follows those that it conflicts with. */
#include <stdio.h>

#include "shadow.h"

enum { TMEM_CELLS = LANES / 16 * COLUMNS };

PER_CLUSTER static Cell *shared_cells[MAX_BLOCKS], *tmem_cells_of[MAX_BLOCKS];

static u32 shared_cell_count(void) { return (sim_launch.shared_end + 15) / 16; }

static void start(void) {
  for (u32 rank = 0; sim_launch.checked && rank < sim_blocks; rank++)
    shared_cells[rank] = allocate(&cluster_arena, shared_cell_count() * sizeof(Cell));
}
AT_CLUSTER_START(start);

/* Those of `lanes` whose time in `times` has not reached `time`. */
static inline u32 behind(const u32 *times, u32 lanes, u32 time) {
  typedef u32 Times __attribute__((vector_size(32)));
  typedef f32 Signs __attribute__((vector_size(32)));
  if (!(lanes & (lanes - 1))) return lanes && times[__builtin_ctz(lanes)] < time ? lanes : 0;
  u32 late = 0;
  for (int i = 0; i < 4; i++) late |= (u32)__builtin_ia32_movmskps256((Signs)(((const Times *)times)[i] < time)) << 8 * i;
  return lanes & late;
}

static u32 behind_past(const Past *past, const Access *earlier, u32 lanes, Plane plane) {
  if (has_made_room(earlier->cluster, rank_of_access(earlier))) return 0;
  const u32 *times = times_in(past, earlier->cluster);
  return times ? behind(times + plane * agents + earlier->group, lanes, earlier->time) : lanes;
}

static inline u32 unordered_in(Plane plane, const Actor *actor, const Access *earlier) {
  u32 lanes = earlier->lanes;
  if (earlier->cluster != this_cluster) return behind_past(actor->clock->past, earlier, lanes, plane);
  if (earlier->group == actor->home && earlier->time != PENDING) {
    if (earlier->time <= actor->synchronised) return 0;
    lanes &= ~actor->own;
  } else if (earlier->group == actor->queues) lanes &= ~actor->follows;
  const u32 *times = plane_of(actor->clock, plane) + earlier->group;
  lanes = behind(times, lanes, earlier->time);
  if (lanes && actor->flags & earlier->flags & PIPELINED) lanes = behind(times, lanes << TENSOR_ISSUES, earlier->time) >> TENSOR_ISSUES;
  return lanes;
}

/* Only a thread's write needs a scope. A read that has its value, and asynchronous work that is over, are so for all. */
static inline Plane plane_needed(const Access *earlier) {
  if (!(earlier->flags & WRITE) || (earlier->flags & ASYNC && earlier->group >= thread_count)) return ORDERED;
  return earlier->flags & SIGNALLED ? EXECUTED : VISIBLE;
}

static inline u32 unordered(const Actor *actor, const Access *earlier) { return unordered_in(plane_needed(earlier), actor, earlier); }

u32 unfollowed(const Actor *actor, const Access *earlier) { return unordered(actor, earlier); }

u32 unfenced(const Actor *actor, const Access *earlier, Plane plane) {
  if (earlier->cluster == this_cluster) return behind(plane_of(actor->clock, plane) + earlier->group, earlier->lanes, earlier->time);
  u32 lanes = behind_past(actor->clock->past, earlier, earlier->lanes, plane);
  return behind_past(actor->clock->fenced_pasts[plane - SHARED_FENCED], earlier, lanes, ORDERED);
}

u32 rank_of_access(const Access *access) { return rank_of_agent(access->group + __builtin_ctz(access->lanes)); }

/* Whether both are strong, and the scope of each includes the other. */
static inline int are_morally_strong(u32 mode, const Access *earlier) {
  if (!(mode & earlier->flags & STRONG)) return 0;
  u32 scope = scope_of(mode) < scope_of(earlier->flags) ? scope_of(mode) : scope_of(earlier->flags);
  if (scope == scope_of(SCOPE_GPU)) return 1;
  if (earlier->cluster != this_cluster) return 0;
  return scope == scope_of(SCOPE_CLUSTER) || sim_blocks == 1 || rank_of_access(earlier) == sim_thread->rank;
}

static const char *place_of(const Cell *cell, u32 parts) {
  static char text[96];
  u32 part = __builtin_ctz(parts);
  for (u32 rank = 0; rank < sim_blocks; rank++) {
    u64 index = ((u64)cell - (u64)shared_cells[rank]) / sizeof *cell, in_tmem = ((u64)cell - (u64)tmem_cells_of[rank]) / sizeof *cell;
    if (index >= shared_cell_count() && in_tmem >= TMEM_CELLS) continue;
    int used = in_tmem >= TMEM_CELLS ? sprintf(text, "byte %lu of shared memory", 16 * index + part - SHARED_START)
                                     : sprintf(text, "lane %lu, column %lu of tensor memory", in_tmem / COLUMNS * 16 + part, in_tmem % COLUMNS);
    if (sim_blocks > 1) sprintf(text + used, " in the block of rank %u", rank);
    return text;
  }
  return describe_global((u64)opened_address() + part);
}

static const char *cause_of(Finding kind, const Actor *actor, u32 mode, const Access *earlier) {
  int is_relaxed = !unordered_in(EXECUTED, actor, earlier), is_global = mode & IN_GLOBAL;
  if (mode & NONCOHERENT) return "ld.global.nc reads %s, which this launch writes. No barrier orders that, so use a plain load.";
  if (kind == PROXY_FENCE)
    return is_global ? "no fence.proxy.async that covers global memory lies between a thread's write to %s and the access of "
                       "the async proxy. Put one after the write."
                     : "no fence.proxy.async lies between a thread's access to %s and that of the async proxy. "
                       "Put one after the first, before the barrier that hands the buffer over.";
  if (kind == SCOPE)
    return mode & earlier->flags & STRONG ? "two strong accesses to %s have a scope that leaves the other out. Widen both."
                                          : "what orders two accesses to %s has too narrow a scope. Release and acquire at the cluster's.";
  if (is_relaxed)
    return "only a relaxed signal lies between two accesses to %s. Release and acquire, or put a fence on each side: "
           "fence.mbarrier_init serves an mbarrier's initialisation, and tcgen05.fence tensor memory.";
  if (kind == REUSE) return "%s is overwritten while an asynchronous reader may still need it. Wait for the reader first.";
  if (kind == EARLY_READ) return "%s is read while an asynchronous write may still be under way. Wait for the write first.";
  return earlier->cluster == this_cluster ? "nothing orders two accesses to %s. Put a barrier between them."
                                          : "nothing orders two blocks' accesses to %s. Release and acquire a flag between them, "
                                            "at the scope `gpu`.";
}

__attribute__((cold)) static void tell(Finding kind, const Actor *actor, u32 mode, const Cell *cell, u32 parts,
                                       const Access *earlier, u32 lanes) {
  if (!is_news(kind, earlier->line)) return;
  char cause[400];
  snprintf(cause, sizeof cause, cause_of(kind, actor, mode, earlier), place_of(cell, parts & earlier->parts));
  report(kind, earlier->line, "%s\n%s %s at @%u\n%s %s at @%u", cause, name_in(earlier->cluster, earlier->group + __builtin_ctz(lanes)),
         earlier->flags & WRITE ? "writes" : "reads", earlier->line, name_of(agent_acting(actor)),
         mode & WRITE ? "writes" : "reads", sim_line);
}

/* Whether the actor follows another write of the same value as `write`. No other writes overlap. */
static int follows_twin(const Actor *actor, const Cell *cell, const Access *write, u32 parts) {
  parts &= write->parts;
  EACH_ACCESS(each, &cell->writes)
    if (each->line == write->line && !(each->flags & STRONG) && unordered(actor, each) != each->lanes) parts &= ~each->parts;
  return !parts;
}

/* Whatever follows a thread's look at a flag follows the writes that made its value. */
static int follows_observer(const Actor *actor, const Accesses *list, u32 parts) {
  EACH_ACCESS(each, list)
    if (each->flags & OBSERVES && each->parts & parts && unordered(actor, each) != each->lanes) return 1;
  return 0;
}

__attribute__((noinline)) static void conflict(const Actor *actor, u32 mode, const Cell *cell, u32 parts, const Access *earlier, u32 lanes) {
  if (!(mode & WRITE) && follows_twin(actor, cell, earlier, parts)) return;
  u32 both = parts & earlier->parts;
  if (earlier->flags & OBSERVED && (follows_observer(actor, &cell->writes, both) || follows_observer(actor, &cell->reads, both))) return;
  Finding kind = !(earlier->flags & ASYNC) || mode & earlier->flags & WRITE ? RACE : mode & WRITE ? REUSE : EARLY_READ;
  if (mode & earlier->flags & STRONG || !unordered_in(ORDERED, actor, earlier)) kind = SCOPE;
  tell(kind, actor, mode, cell, parts, earlier, lanes);
}

/* In global memory only a write needs a proxy fence after it. */
__attribute__((always_inline)) static inline void check(const Actor *actor, u32 mode, const Cell *cell, u32 parts, const Access *earlier) {
  if (are_morally_strong(mode, earlier)) return;
  u32 lanes = unordered(actor, earlier);
  if (lanes) conflict(actor, mode, cell, parts, earlier, lanes);
  else if (mode & ~earlier->flags & ASYNC_PROXY && (!(mode & IN_GLOBAL) || earlier->flags & WRITE)) {
    lanes = unfenced(actor, earlier, mode & IN_GLOBAL ? GLOBAL_FENCED : SHARED_FENCED);
    if (lanes) tell(PROXY_FENCE, actor, mode, cell, parts, earlier, lanes);
  }
}

void reserve(Accesses *list, u32 count) {
  if (count <= list->capacity) return;
  list->capacity = 2 * count + 1;
  list->items = memcpy(allocate(&cluster_arena, list->capacity * sizeof(Access)), list->items, list->count * sizeof(Access));
}

static inline void append(Accesses *list, Access access) {
  if (list->count == list->capacity) reserve(list, list->count + 1);
  list->items[list->count++] = access;
}

/* Adds an access that does not conflict with the list's, in place of those of its own lanes that it stands for, and
 * of its whole group's up to `synchronised`. */
__attribute__((always_inline)) static inline void join(Accesses *list, Access access, u32 synchronised) {
  Access *same = 0;
  EACH_ACCESS(each, list) {
    if (each->group != access.group || each->parts & ~access.parts) continue;
    if ((each->flags ^ access.flags) & ~OBSERVED || each->cluster != access.cluster) continue;
    if (each->time == access.time && each->parts == access.parts && each->line == access.line && each->flags == access.flags) same = each;
    else if (each->time == PENDING && access.time != PENDING) continue;
    else if (each->time <= synchronised || !(each->lanes &= ~access.lanes)) *each-- = list->items[--list->count];
  }
  if (same) same->lanes |= access.lanes;
  else append(list, access);
}

__attribute__((always_inline)) static inline void join_actor(Accesses *list, const Actor *actor, u32 parts, u32 mode) {
  join(list, access_by(actor, parts, mode), actor->group == actor->home ? actor->synchronised : 0);
}

/* A fence that acquired a tensor map conflicts with nothing, and any write undoes it. */
static inline int is_fence(const Access *access) { return (access->flags & (MAP | WRITE)) == MAP; }

static inline void check_all(const Accesses *list, const Actor *actor, const Cell *cell, u32 parts, u32 mode) {
  EACH_ACCESS(each, list)
    if (each->parts & parts && !is_fence(each)) check(actor, mode, cell, parts, each);
}

/* Takes from the list what a write stands for from now on. */
static inline void erase(Accesses *list, u32 parts) {
  EACH_ACCESS(each, list)
    if (!(each->parts &= ~parts)) *each-- = list->items[--list->count];
}

/* Threads may store the same value by the same instruction in any order. */
static int is_twin(const Actor *actor, const Cell *cell, u32 parts) {
  EACH_ACCESS(each, &cell->writes)
    if (each->line == sim_line && each->parts == parts && unordered(actor, each)) return 1;
  return 0;
}

/* Checks an access against the writes. Returns the parts that nothing has written. */
static inline u32 follow_writes(const Actor *actor, const Cell *cell, u32 parts, u32 mode) {
  u32 unwritten = parts;
  EACH_ACCESS(each, &cell->writes)
    if (each->parts & parts) unwritten &= ~each->parts, check(actor, mode, cell, parts, each);
  return unwritten;
}

static void observe(Cell *cell, u32 parts, u32 mode) {
  EACH_ACCESS(each, &cell->writes)
    if (each->parts & parts && are_morally_strong(mode, each)) each->flags |= OBSERVED;
}

__attribute__((always_inline)) static inline u32 touch_cell(const Actor *actor, Cell *cell, u32 parts, u32 mode) {
  if (mode & SAME_VALUE && is_twin(actor, cell, parts)) return join_actor(&cell->writes, actor, parts, mode), 0;
  u32 unwritten = follow_writes(actor, cell, parts, mode);
  if (mode & OBSERVES) observe(cell, parts, mode);
  if (!(mode & WRITE)) return join_actor(&cell->reads, actor, parts, mode), unwritten;
  check_all(&cell->reads, actor, cell, parts, mode);
  if (mode & STRONG) return join_actor(&cell->writes, actor, parts, mode | (unwritten && !(mode & IN_GLOBAL) ? FIRST : 0)), 0;
  erase(&cell->writes, parts), erase(&cell->reads, parts);
  append(&cell->writes, access_by(actor, parts, mode));
  return 0;
}

u32 access_cell(const Actor *actor, Cell *cell, u32 parts, u32 mode) {
  if (mode & NONCOHERENT)
    EACH_ACCESS(each, &cell->writes)
      if (each->parts & parts) tell(RACE, actor, mode, cell, parts, each, each->lanes);
  return touch_cell(actor, cell, parts, mode);
}

void join_read(const Actor *actor, Cell *cell, u32 mode) { join_actor(&cell->reads, actor, 0xffff, mode); }

static inline Cell *cell_of(const void *shared) { return &shared_cells[rank_of(shared)][offset_of(shared) / 16]; }
static Cell *open_cell(const void *address) { return is_shared(address) ? cell_of(address) : open_global(address); }

void touch(const Actor *actor, const void *address, u32 size, u32 mode) {
  if (!actor->clock) return;
  if (!is_shared(address)) return is_global(address) ? touch_global(actor, address, size, mode | actor->flags) : (void)0;
  if (rank_of(address) != sim_thread->rank) visit(actor, rank_of(address));
  Cell *cell = cell_of(address);
  for (u32 parts = parts_of(address, size), count = (size + 15) / 16; count--; cell++) {
    u32 unwritten = touch_cell(actor, cell, parts, mode | actor->flags);
    if (unwritten && is_news(SUSPECT_READ, 0))
      report(SUSPECT_READ, 0, "%s is read before anything has written it.\n%s reads at @%u", place_of(cell, unwritten),
             name_of(agent_acting(actor)), sim_line);
  }
}

void touch_tmem(const Actor *actor, u32 rank, u32 first_lane, u32 lanes, u32 column, u32 columns, u32 mode) {
  if (!actor->clock) return;
  Cell *cells = tmem_cells_of[rank] = tmem_cells_of[rank] ?: allocate(&cluster_arena, TMEM_CELLS * sizeof *cells);
  mode |= actor->flags & ~ASYNC_PROXY;
  for (u32 lane = first_lane, end = lane + lanes; lane < end; lane = (lane | 15) + 1) {
    u32 parts = ((1u << (end - lane < 16 ? end - lane : 16)) - 1) << lane % 16 & 0xffff;
    Cell *cell = &cells[lane / 16 * COLUMNS + column];
    for (u32 i = 0; i < columns; i++) touch_cell(actor, cell + i, parts, mode & ~(SAME_VALUE | OBSERVES | STRONG));
  }
}

void check_written(const void *barrier) {
  Actor actor = thread_actor();
  if (actor.clock) follow_writes(&actor, cell_of(barrier), parts_of(barrier, 8), READ);
}

void release_init(const void *barrier) {
  Actor actor = thread_actor();
  EACH_ACCESS(each, &cell_of(barrier)->writes)
    if (each->parts & parts_of(barrier, 8) && unordered(&actor, each) != each->lanes) each->flags |= SIGNALLED;
}

/* A read of what nothing at all has written is left to `touch`, since its value may be discarded. */
void check_initialised(const Actor *actor, const void *shared, u32 size, u32 mode) {
  if (!actor->clock) return;
  for (Cell *cell = cell_of(shared); cell < cell_of(shared) + (size + 15) / 16; cell++) {
    u32 unknown = parts_of(shared, size), unwritten = unknown;
    EACH_ACCESS(each, &cell->writes) {
      unwritten &= ~each->parts;
      if (!(each->flags & STRONG) || unordered(actor, each) != each->lanes) unknown &= ~each->parts;
    }
    if (!(mode & UPDATES)) unknown &= ~unwritten;
    if (unknown && is_news(UNINITIALISED, 0))
      report(UNINITIALISED, 0, "%s is %s, and may hold anything: no write is known to come first. Give it a value, and pass "
             "a barrier.\n%s reads at @%u", place_of(cell, unknown), mode & UPDATES ? "changed by an atomic" : "read as a flag",
             name_of(agent_acting(actor)), sim_line);
  }
}

int is_strongly_written(const void *address) {
  Cell *cell = open_cell(address);
  EACH_ACCESS(each, &cell->writes)
    if (each->flags & STRONG && each->parts & parts_of(address, 1)) return 1;
  return 0;
}

void settle(const void *address, u32 size, u32 mode, u32 agent, u32 time) {
  Cell *cell = open_cell(address);
  Accesses *list = mode & WRITE ? &cell->writes : &cell->reads;
  u32 lane = 1u << sim_thread->lane;
  EACH_ACCESS(each, list) {
    if (each->time != PENDING || each->group != (SELF->agent & ~31) || !(each->lanes & lane)) continue;
    if (each->cluster != this_cluster || each->parts & ~parts_of(address, size)) continue;
    Access settled = *each;
    settled.group = agent & ~31, settled.lanes = 1u << agent % 32, settled.time = time;
    if (!(each->lanes &= ~lane)) *each = list->items[--list->count];
    join(list, settled, 0);
    if (!is_shared(address)) close_global();
    return;
  }
}

Actor thread_actor(void) {
  const Thread *t = SELF;
  u32 home = t->agent & ~31, lane = 1u << t->is.lane, joint = queue_of(t, JOINT);
  return (Actor){t->clock, home, lane, time_of(t), 0, home, t->warp->synchronised, lane, joint & ~31, 1u << joint % 32};
}

Actor warp_actor(Queue queue, u32 flags) {
  Actor actor = thread_actor();
  u32 agent = queue_of(SELF, queue);
  actor.clock = common_clock(SELF), actor.own = 0, actor.flags = flags;
  actor.group = agent & ~31, actor.lanes = 1u << agent % 32, actor.time = ++ticks[agent];
  return actor;
}

Actor async_actor(Thread *t, u32 agent, u32 flags) {
  Actor actor = {0, agent & ~31, 1u << agent % 32, ++ticks[agent], flags | ASYNC};
  publish(t, &actor.clock, ALL_PLANES);
  return actor;
}

void *sim_access(void *pointer, u32 size, u32 mode) {
  SELF->has_worked = 1;
  Actor actor = thread_actor();
  touch(&actor, pointer, size, mode);
  return pointer;
}

void sim_read_noncoherent(void *pointer, u32 size) { sim_access(pointer, size, READ | NONCOHERENT); }

void *sim_warp_access(void *pointer, u32 size, u32 mode) {
  Actor actor = warp_actor(JOINT, 0);
  touch(&actor, pointer, size, mode);
  return pointer;
}

void sim_store(void *pointer, const void *values, u32 size) {
  u32 same = SAME_VALUE;
  for (u32 i = 0; i < size && same; i++) same = ((u8 *)pointer)[i] == ((const u8 *)values)[i] ? same : 0;
  note_store();
  memcpy(sim_access(pointer, size, WRITE | same), values, size);
}
