/* What happens before what, by vector clocks.
 *
 * Threads that know the same share one clock. A thread's knowledge of itself and of its warp is kept beside its
 * clock, so that the many instructions at which a warp meets cost next to nothing. */
#include <stdlib.h>

#include "machine.h"

enum { FLAGS = 61 };

u32 agents, ticks[MAX_BLOCKS * (MAX_THREADS + MAX_THREADS / 32 * QUEUES + MBARRIER_AGENTS)];

static Clock **made, *unused;
static u32 made_count;
static u64 serials;
/* The latest result of `acquire`, of `learn` and of a proxy fence: the next lane will most likely want the same. */
static struct { u64 from, with; Clock *result; } acquired, learnt, fenced;
/* What was released through flags in memory. Flags that share a place here seem to order more than they do. */
static Clock *flags[FLAGS];

static u32 queue_agents(void) { return (sim_blocks * block_size / 32 * QUEUES + 31) / 32 * 32; }

u32 mbarrier_agent(u32 rank, u32 index) {
  return sim_blocks * block_size + queue_agents() + rank * MBARRIER_AGENTS + index % MBARRIER_AGENTS;
}

static Clock *fresh(const Clock *original) {
  Clock *clock = unused;
  if (clock) unused = clock->next;
  else {
    made = realloc(made, (made_count + 1) * sizeof *made);
    clock = made[made_count++] = aligned_alloc(32, sizeof *clock + 8 * agents);
  }
  *clock = (Clock){1, ++serials, original ? original->serial : 0};
  original ? memcpy(clock->times, original->times, 8 * agents) : memset(clock->times, 0, 8 * agents);
  return clock;
}

Clock *copy_clock(const Clock *original) { return original ? fresh(original) : 0; }

void drop(Clock **clock) {
  if (*clock && !--(*clock)->references) (*clock)->next = unused, unused = *clock;
  *clock = 0;
}

void start_clocks(void) {
  while (made_count) free(made[--made_count]);
  unused = acquired.result = learnt.result = fenced.result = 0, acquired.from = learnt.from = fenced.from = 0;
  memset(flags, 0, sizeof flags);
  agents = mbarrier_agent(sim_blocks, 0);
  memset(ticks, 0, agents * sizeof *ticks);
  Clock *nothing = sim_launch.checked ? fresh(0) : 0;
  EVERY_THREAD(t) adopt(t, nothing);
}

static inline void raise_to(u32 *time, u32 least) { *time = *time > least ? *time : least; }

static void join(u32 *restrict into, const u32 *restrict from, u32 count) {
  for (u32 i = 0; i < count; i++) raise_to(&into[i], from[i]);
}

void keep_least(Clock *into, const Clock *other) {
  for (u32 i = 0; into && i < 2 * agents; i++) into->times[i] = into->times[i] < other->times[i] ? into->times[i] : other->times[i];
}

void publish(Thread *t, Clock **clock) {
  if (!t->clock) return;
  Clock *into = *clock = *clock ?: fresh(t->clock);
  if (into->merged != t->clock->serial) join(into->times, t->clock->times, 2 * agents);
  into->merged = t->clock->serial, into->serial = ++serials;
  u32 *lanes = into->times + (t->agent & ~31), synchronised = t->warp->synchronised, warp_fenced = t->warp_fenced;
  u32 *fenced_lanes = lanes + agents;
  for (u32 lane = 0; lane < 32; lane++) raise_to(&lanes[lane], synchronised);
  for (u32 lane = 0; lane < 32; lane++) raise_to(&fenced_lanes[lane], warp_fenced);
  raise_to(&fenced_lanes[t->is.lane], t->fenced);
  t->time = (lanes[t->is.lane] = time_of(t)) + 1;
  raise_to(&t->warp->latest, t->time);
}

void note(Clock **clock, u32 agent, u32 time) {
  if (!sim_launch.checked) return;
  *clock = *clock ?: fresh(0);
  raise_to(&(*clock)->times[agent], time);
  (*clock)->serial = ++serials;
}

void adopt(Thread *t, Clock *clock) {
  if (!clock) return;
  clock->references++;
  drop(&t->clock);
  t->clock = clock, t->warp->diverged = 1;
}

void acquire(Thread *t, const Clock *clock) {
  if (!clock || t->acquired == clock->serial) return;
  if (acquired.from != t->clock->serial || acquired.with != clock->serial) {
    drop(&acquired.result);
    acquired.from = t->clock->serial, acquired.with = clock->serial, acquired.result = fresh(t->clock);
    join(acquired.result->times, clock->times, 2 * agents);
  }
  adopt(t, acquired.result);
  t->acquired = clock->serial;
}

void learn(Thread *t, u32 agent, u32 time) {
  if (!t->clock || t->clock->times[agent] >= time) return;
  u64 lesson = (u64)agent << 32 | time;
  if (learnt.from != t->clock->serial || learnt.with != lesson) {
    drop(&learnt.result);
    learnt.from = t->clock->serial, learnt.with = lesson, learnt.result = fresh(t->clock);
    learnt.result->times[agent] = time;
  }
  adopt(t, learnt.result);
}

void learn_together(Thread *t, u32 agent, u32 time) {
  learn(t, agent, time);
  EACH_LANE(lane, t->warp->alive) adopt(t - t->is.lane + lane, t->clock);
  t->warp->diverged = 0;
}

void join_lanes(Thread *first, u32 members) {
  Warp *warp = first->warp;
  if (warp->diverged || members != warp->alive) {
    Clock *clock = 0;
    EACH_LANE(lane, members) publish(first + lane, &clock);
    EACH_LANE(lane, members) adopt(first + lane, clock);
    drop(&clock);
  }
  if (members == warp->alive) {
    raise_to(&warp->latest, warp->synchronised + 1);
    warp->synchronised = warp->latest, warp->diverged = 0;
  }
}

void sim_fence_proxy(void) {
  Thread *t = SELF;
  if (!t->clock) return;
  if (fenced.from != t->clock->serial) {
    drop(&fenced.result);
    fenced.from = t->clock->serial, fenced.result = fresh(t->clock);
    join(fenced.result->times + agents, fenced.result->times, agents);
  }
  adopt(t, fenced.result);
  t->fenced = time_of(t), t->warp_fenced = t->warp->synchronised;
  t->time = t->fenced + 1;
  raise_to(&t->warp->latest, t->time);
}

void sim_fence(void) { SELF->has_fenced = 1; }

/* A relaxed write releases only what a fence has ordered, which is taken to be everything once there has been one. */
void sim_release(const void *flag, int always) {
  if (always || SELF->has_fenced) publish(SELF, &flags[(u64)flag / 4 % FLAGS]);
}

void sim_acquire(const void *flag) { acquire(SELF, flags[(u64)flag / 4 % FLAGS]); }

void close_group(Groups *groups, u32 time) { groups->times[groups->count++ % GROUPS_KEPT] = time; }

u32 finished_time(const Groups *groups, u32 pending) {
  if (pending >= GROUPS_KEPT) fail(NOT_MODELLED, "a wait that leaves %u groups pending", pending);
  return groups->count > pending ? groups->times[(groups->count - pending - 1) % GROUPS_KEPT] : 0;
}
