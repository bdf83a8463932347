/* A warp's barrier, a block's 16, and the cluster's one. */
#include "machine.h"

enum { BARRIERS = 16 };

/* One use of a barrier, from its first arrival to its last. An arrival's time is one of its warp's JOINT queue. */
typedef struct { u32 arrived, expected, lanes, votes, line, warps; struct { u32 time, line; } arrivals[MAX_THREADS / 32]; } Round;
typedef struct { Round now, last; Clock *clock; } Barrier;
typedef struct { u32 index, count, waits, aligned, vote; } Arrival;

PER_CLUSTER static Barrier *barriers[MAX_BLOCKS][BARRIERS];
PER_CLUSTER static struct { u32 arrived, phase; Clock *gathering, *completed; } cluster;

static void warp_synchronise(u32 **lanes, u32 members) { join_lanes(first_lane(SELF), members); }

void sim_warp_barrier(u32 mask) { sim_collective(warp_synchronise, 0, mask); }

void report_skipped_barrier(void) {
  Warp *warp = SELF->warp;
  report(MISUSE, warp->skipped_barrier, "some lanes of a warp skip a barrier that all must execute, and run on.\n"
         "%s waits at @%u\nall lanes go on to @%u", name_of(SELF->agent), warp->skipped_barrier, sim_line);
  warp->skipped_store = 0;
}

/* Lanes may leave before an aligned barrier, but not go round it. That shows when the others come to the same store. */
static void check_alignment(u32 **lanes, u32 members) {
  Thread *first = first_lane(SELF);
  EACH_LANE(lane, members)
    if (first[lane].line != sim_line && is_news(MISUSE, first[lane].line))
      report(MISUSE, first[lane].line, "the lanes of a warp come to different barriers, and all must execute the same.\n"
             "%s is at @%u\n%s is at @%u", name_of(SELF->agent), sim_line, name_of(first[lane].agent), first[lane].line);
  EACH_LANE(lane, ~members) {
    u32 store = first[lane].last_store;
    EACH_LANE(other, store ? members : 0) store = first[other].last_store == store ? 0 : store;
    if (store) first->warp->skipped_barrier = sim_line, first->warp->skipped_store = store;
  }
  for (u32 lane = 0; lane < 32; lane++) first[lane].last_store = 0;
}

static void try_barrier(Barrier *barrier) {
  if (!barrier || !barrier->now.arrived || barrier->now.arrived < (barrier->now.expected ?: alive[sim_thread->rank])) return;
  EACH_THREAD(t, sim_thread->rank)
    if (t->state == AT_BARRIER && t->awaited == barrier) {
      t->barrier_votes = barrier->now.votes, t->is.barrier_total = barrier->now.lanes;
      adopt(t, barrier->clock);
      t->warp->diverged = 0;
    }
  wake(AT_BARRIER, barrier);
  drop(&barrier->clock);
  barrier->last = barrier->now, barrier->now = (Round){0};
}

/* A barrier only counts. So an arrival that may come before the last round is over would be counted in that round.
 * A warp may count twice in one round, as in FlashAttention. */
static void check_turn(const Barrier *barrier, const Arrival *arrival) {
  if (barrier->last.expected == 32 && arrival->count == 32) return;
  EACH_LANE(other, barrier->last.warps) {
    u32 agent = queue_of(threads + sim_thread->rank * block_size + 32 * other, JOINT), line = barrier->last.arrivals[other].line;
    if (!runs_after(SELF, agent, barrier->last.arrivals[other].time) && is_news(BARRIER, line))
      report(BARRIER, line, "nothing keeps two uses of barrier %u apart, so an arrival for the second may count for the first. "
             "Give each a barrier of its own.\n%s arrives for the first at @%u\n%s arrives for the second at @%u", arrival->index,
             name_of(agent), line, name_of(queue_of(SELF, JOINT)), sim_line);
  }
}

static void warp_arrive(u32 **lanes, u32 members) {
  const Arrival *arrival = (Arrival *)lanes[sim_thread->lane];
  Thread *first = first_lane(SELF);
  Barrier **place = &barriers[sim_thread->rank][arrival->index];
  Barrier *barrier = *place = *place ?: allocate(&cluster_arena, sizeof *barrier);
  Round *round = &barrier->now;
  if (arrival->aligned) check_alignment(lanes, members);
  if (round->arrived && (round->expected ?: block_size) != (arrival->count ?: block_size))
    sim_fail("barrier %u is in use for %u threads, not %u.\nothers have arrived at @%u", arrival->index,
             round->expected ?: block_size, arrival->count ?: block_size, round->line);
  check_turn(barrier, arrival);
  round->expected = arrival->count, round->line = sim_line, round->warps |= 1u << sim_thread->warp;
  round->lanes += __builtin_popcount(members), round->arrived += arrival->count ? 32 : __builtin_popcount(members);
  round->arrivals[sim_thread->warp].time = ++ticks[queue_of(SELF, JOINT)], round->arrivals[sim_thread->warp].line = sim_line;
  int speaks_for_all = arrival->waits && !first->warp->diverged;
  if (speaks_for_all) join_lanes(first, members);
  EACH_LANE(lane, members) {
    const Arrival *own = (Arrival *)lanes[lane];
    if (own->index != arrival->index) sim_fail("lane %u of its warp comes to barrier %u instead, at @%u", lane, own->index, first[lane].line);
    round->votes += own->vote;
    if (!speaks_for_all || lane == sim_thread->lane) publish(first + lane, &barrier->clock, ALL_PLANES);
    if (own->waits) suspend_thread(first + lane, AT_BARRIER, barrier);
  }
  try_barrier(barrier);
}

/* A `count` of 0 means every thread that has not exited. With a count, a warp counts as 32. */
u32 sim_barrier(u32 index, u32 count, int waits, int aligned, u32 vote) {
  if (index >= BARRIERS) sim_fail("there are %d barriers, and none has the number %u.", BARRIERS, index);
  if (count % 32) sim_fail("a barrier's thread count must be a multiple of 32, not %u.", count);
  sim_collective(warp_arrive, (u32 *)&(Arrival){index, count, waits, aligned, vote}, ~0u);
  return SELF->barrier_votes;
}

static void try_cluster_barrier(void) {
  u32 expected = 0;
  for (u32 rank = 0; rank < sim_blocks; rank++) expected += alive[rank];
  if (!cluster.arrived || cluster.arrived < expected) return;
  drop(&cluster.completed);
  cluster.completed = cluster.gathering, cluster.gathering = 0, cluster.arrived = 0, cluster.phase++;
  wake(AT_BARRIER, &cluster);
}

void sim_cluster_arrive(u32 order, int aligned) {
  if (aligned) sim_collective(check_alignment, 0, ~0u);
  if (SELF->cluster_phase > cluster.phase) sim_fail("it arrives at the cluster's barrier twice, with no wait between.");
  SELF->cluster_phase = cluster.phase + 1, cluster.arrived++;
  signal_within(&cluster.gathering, sim_blocks > 1 ? SCOPE_CLUSTER : SCOPE_CTA, order);
  try_cluster_barrier();
}

void sim_cluster_wait(int aligned) {
  if (aligned) sim_collective(check_alignment, 0, ~0u);
  if (!SELF->cluster_phase || SELF->cluster_phase > cluster.phase) suspend(AT_BARRIER, &cluster), reschedule();
  acquire(SELF, cluster.completed, ALL_PLANES);
  SELF->cluster_phase = 0;
}

/* A thread that has exited is no longer waited for. */
static void excuse(void) {
  for (u32 i = 0; i < BARRIERS; i++) try_barrier(barriers[sim_thread->rank][i]);
  cluster.arrived -= SELF->cluster_phase > cluster.phase;
  try_cluster_barrier();
}
AT_THREAD_END(excuse);
